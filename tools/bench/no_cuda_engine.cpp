#include "bench/engine.hpp"
#include "bench/settings.hpp"

namespace allfold::bench {

std::unique_ptr<Engine> make_cuda_engine(int /*gpu*/) {
  throw Refusal("--device: Allfold was built without CUDA");
}

}  // namespace allfold::bench

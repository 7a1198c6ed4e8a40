#include "bench/runtime.hpp"
#include "bench/settings.hpp"

namespace allfold::bench {

std::unique_ptr<DeviceRuntime> make_gpu_runtime(int /*gpu*/) {
  throw Refusal("--device: Allfold was built without CUDA");
}

}  // namespace allfold::bench

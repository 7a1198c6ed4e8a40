// Averages a vector over the ranks of a job. With Allfold installed under PREFIX:
//
//   cmake -S examples/cpp -B build/average -DCMAKE_PREFIX_PATH=PREFIX
//   cmake --build build/average
//   allfold run -n 4 build/average/average      (or mpirun, torchrun, srun)
#include <allfold/allfold.hpp>
#include <cstdio>
#include <vector>

int main() {
  try {
    auto comm = allfold::Communicator::from_environment({.device = allfold::Device::cpu()});
    std::vector<float> gradients(1000, static_cast<float>(comm.rank()));
    comm.all_reduce(gradients, allfold::Op::avg);
    std::printf("rank %d of %d: the average is %g\n", comm.rank(), comm.size(), gradients.back());
  } catch (const allfold::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

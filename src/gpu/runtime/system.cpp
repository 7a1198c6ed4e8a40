// What GPUs there are. None of this makes a context.
#include "gpu/runtime/entry.hpp"
#include "gpu/runtime/gpu.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::gpu {

bool built() { return true; }
bool overlooks_gpu() { return false; }

int device_count() {
  const StandardDescriptorGuard guard;
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess) {
    keep_standard_descriptors_taken();
    return count;
  }
  // The runtime calls a driver that is missing too old.
  if (result == cudaErrorNoDevice || result == cudaErrorStubLibrary || !driver_may_have_gpus())
    return 0;
  throw CudaError(concat("could not start CUDA: ", cudaGetErrorString(result),
                         " (Allfold was built with CUDA ", CUDART_VERSION / 1000, ".",
                         CUDART_VERSION % 1000 / 10, "; to use the CPU, set ALLFOLD_DEVICE=cpu)"));
}

int current_device() {
  keep_standard_descriptors_taken();
  int index = 0;
  check(cudaGetDevice(&index), "start CUDA");
  return index;
}

GpuInfo describe_device(int index) {
  require_device(index);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe a GPU");
  GpuInfo info{.name = properties.name,
               .compute_capability = properties.major * 10 + properties.minor,
               .multiprocessors = properties.multiProcessorCount,
               .memory_bytes = properties.totalGlobalMem,
               .under_mps = under_mps(index),
               .peers = {}};
  for (int peer = 0; peer < device_count(); ++peer) {
    int reachable = 0;
    if (peer != index) check(cudaDeviceCanAccessPeer(&reachable, index, peer), "describe a GPU");
    if (reachable != 0) info.peers.push_back(peer);
  }
  return info;
}

}  // namespace allfold::gpu

#include "gpu/runtime/links.hpp"

#include <algorithm>

namespace allfold::gpu {

bool stores_whole_lines(const Gpu& gpu, std::span<const algorithms::Site> sites) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "start CUDA");
  return std::ranges::all_of(sites, [&](const algorithms::Site& site) {
    if (site.gpu == gpu.uuid()) return true;
    int peer = 0;
    while (peer < count && uuid_of(peer) != site.gpu) ++peer;
    int native = 0;
    return peer < count &&
           cudaDeviceGetP2PAttribute(&native, cudaDevP2PAttrNativeAtomicSupported, gpu.index(),
                                     peer) == cudaSuccess &&
           native != 0;
  });
}

}  // namespace allfold::gpu

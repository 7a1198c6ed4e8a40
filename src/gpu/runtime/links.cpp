#include "gpu/runtime/links.hpp"

#include <algorithm>

namespace allfold::gpu {

bool stores_whole_lines(const GpuDevice& gpu, std::span<const plan::GpuPeerInfo> peers) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "start CUDA");
  return std::ranges::all_of(peers, [&](const plan::GpuPeerInfo& info) {
    if (info.gpu == gpu.uuid()) return true;
    int peer = 0;
    while (peer < count && uuid_of(peer) != info.gpu) ++peer;
    int native = 0;
    return peer < count &&
           cudaDeviceGetP2PAttribute(&native, cudaDevP2PAttrNativeAtomicSupported, gpu.index(),
                                     peer) == cudaSuccess &&
           native != 0;
  });
}

}  // namespace allfold::gpu

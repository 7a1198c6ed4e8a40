#pragma once

#include <span>

#include "gpu/runtime/gpu.hpp"
#include "plan/gpu_placement.hpp"

namespace allfold::gpu {

/// Whether a warp's store of a cache line reaches the memory of every peer's GPU in one piece. It
/// does within a GPU and over NVLink, which unlike PCIe has native atomics. Of a GPU that this
/// process cannot see, it cannot tell.
bool stores_whole_lines(const GpuDevice& gpu, std::span<const plan::GpuPeerInfo> peers);

}  // namespace allfold::gpu

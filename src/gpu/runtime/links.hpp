#pragma once

#include <span>

#include "gpu/memory/shared.hpp"
#include "gpu/runtime/gpu.hpp"
#include "plan/gpu_placement.hpp"

namespace allfold::gpu {

/// Whether a warp's store of a cache line reaches the memory of every peer's GPU in one piece. It
/// does within a GPU and over NVLink, which unlike PCIe has native atomics. Of a GPU that this
/// process cannot see, it cannot tell.
bool stores_whole_lines(const GpuDevice& gpu, std::span<const plan::GpuPeerInfo> peers);

/// Whether every rank's kernels can read and write every region. A driver grants peer access that
/// a PCIe switch or an IOMMU then silently drops. Collective; overwrites the regions' first pages.
bool passes_self_test(const Setup& setup, const Regions& regions);

/// The types whose sums NVLS gets right in all but their order, and spreads to every rank.
/// Collective; needs the multicast view, and overwrites the regions' first pages.
plan::TypeSet test_nvls(const Setup& setup, const Regions& regions);

}  // namespace allfold::gpu

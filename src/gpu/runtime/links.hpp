// Set-up's tests of the links between GPUs. They are collective, and overwrite the start of every
// region. A kernel that does not finish makes all ranks throw a TimeoutError that names its rank.
#pragma once

#include "gpu/memory/shared.hpp"

namespace allfold::gpu {

/// Whether every rank's kernels can read and write every region. A driver grants peer access that
/// a PCIe switch or an IOMMU then silently drops.
bool passes_self_test(const Setup& setup, const Regions& regions);

/// How much of each region `time_links` needs.
inline constexpr std::size_t timed_region_bytes = std::size_t{2} << 20U;
/// How long the slowest rank takes to read from and write to every other's region, while all do so.
/// It is the same on every rank.
Seconds time_links(const Setup& setup, const Regions& regions);

/// The types whose sums NVLS gets right in all but their order, and spreads to every rank. It needs
/// the multicast view.
plan::TypeSet test_nvls(const Setup& setup, const Regions& regions);

}  // namespace allfold::gpu

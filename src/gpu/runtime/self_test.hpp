#pragma once

#include "gpu/memory/shared.hpp"

namespace allfold::gpu {

/// Whether every rank's kernels can read and write every region. A driver grants peer access that
/// a PCIe switch or an IOMMU then silently drops. Collective; overwrites the regions' first pages.
bool passes_self_test(const Setup& setup, const Regions& regions);

/// The types whose sums NVLS gets right in all but their order, and spreads to every rank.
/// Collective; needs the multicast view, and overwrites the regions' first pages.
plan::TypeSet test_nvls(const Setup& setup, const Regions& regions);

}  // namespace allfold::gpu

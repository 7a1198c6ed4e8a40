// The NVSwitch's view of every rank's region at once.
#pragma once

#include <memory>

#include "gpu/memory/shared.hpp"
#include "health/team.hpp"

namespace allfold::gpu {

/// Maps the view behind the last region, for as long as the result lives, which must not outlive
/// `monitor`. Null, on every rank, if any cannot. Collective; each rank must have a GPU of its own,
/// and `regions` be GPU memory.
std::shared_ptr<void> map_multicast(const Setup& setup, const Regions& regions,
                                    const health::Team& team);

}  // namespace allfold::gpu

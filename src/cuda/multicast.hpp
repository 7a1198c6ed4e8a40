// The NVSwitch's view of every rank's region at once.
#pragma once

#include <memory>

#include "control/session.hpp"
#include "cuda/shared.hpp"

namespace allfold::cuda {

/// Maps the view behind the last region, for as long as the result lives, which must not outlive
/// `session`. Null, on every rank, if any cannot. Collective; each rank must have a GPU of its own,
/// and `regions` be GPU memory.
std::shared_ptr<void> map_multicast(const Setup& setup, const Regions& regions,
                                    const control::Session& session);

}  // namespace allfold::cuda

// Calls that talk to other ranks' kernels, in one launch, so that they all progress together.
#pragma once

#include <span>

#include "gpu/launch/launcher.hpp"
#include "gpu/launch/request.hpp"

namespace allfold::gpu {

/// `requests` are in issue order. If they have sends or receives, they have at most one collective
/// of each rank. Unless the launch `is_alone` in its group, it keeps to the room in CUDA's queue.
void launch_per_rank(Launcher& launcher, std::span<const LaunchRequest> requests, bool is_alone);

}  // namespace allfold::gpu

// Calls that talk to other ranks' kernels, in one launch, so that they all progress together.
#pragma once

#include <span>

#include "gpu/launch/launcher.hpp"
#include "gpu/launch/order.hpp"

namespace allfold::gpu {

/// `orders` are in issue order. If they have sends or receives, they have at most one collective of
/// each rank. Unless the launch `is_alone` in its group, it keeps to the room in CUDA's queue.
void launch_tasks(Launcher& launcher, std::span<const Order> orders, bool is_alone);

}  // namespace allfold::gpu

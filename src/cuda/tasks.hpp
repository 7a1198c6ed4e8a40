// Calls that talk to other ranks' kernels, in one launch, so that they all progress together.
#pragma once

#include <span>

#include "cuda/launcher.hpp"
#include "cuda/order.hpp"

namespace allfold::cuda {

/// `orders` has at most one collective of each rank, and any sends and receives, in issue order.
void launch_tasks(Launcher& launcher, std::span<const Order> orders);

}  // namespace allfold::cuda

// Calls whose ranks are all at hand. One kernel does the work of all, on their own buffers: no
// scratch memory, no flags, no waiting.
#pragma once

#include <span>
#include <vector>

#include "cuda/launcher.hpp"
#include "cuda/order.hpp"
#include "protocol/team.hpp"

namespace allfold::cuda {

/// `orders` has one call of each rank of a communicator, in rank order. Launches nothing and
/// returns false if they disagree, which the task kernel will report, or if the call needs scratch
/// memory.
bool try_fused_collective(Launcher& launcher, std::span<const Order> orders);

/// The kernel adds 1 to `counter`, unless that is null.
void launch_moves(Launcher& launcher, const Capacity& capacity, std::vector<protocol::Move> moves,
                  std::uint64_t* counter = nullptr);

}  // namespace allfold::cuda

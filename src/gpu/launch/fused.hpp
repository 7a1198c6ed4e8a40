// Calls whose ranks are all at hand. One kernel does the work of all, on their own buffers: no
// scratch memory, no flags, no waiting.
#pragma once

#include <span>
#include <vector>

#include "gpu/device/protocol/team.hpp"
#include "gpu/launch/launcher.hpp"
#include "gpu/launch/order.hpp"

namespace allfold::gpu {

/// `orders` has one call of each rank of a communicator, in rank order. Launches nothing and
/// returns false if they disagree, which the task kernel will report, or if the call needs scratch
/// memory.
bool try_fused_collective(Launcher& launcher, std::span<const Order> orders);

/// The kernel adds 1 to `counter`, unless that is null.
void launch_moves(Launcher& launcher, const Capacity& capacity, std::vector<protocol::Move> moves,
                  std::uint64_t* counter = nullptr);

}  // namespace allfold::gpu

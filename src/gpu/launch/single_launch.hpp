// Calls whose ranks are all at hand. One kernel does the work of all, on their own buffers: no
// scratch memory, no flags, no waiting.
#pragma once

#include <span>
#include <vector>

#include "gpu/device/protocol/block.hpp"
#include "gpu/launch/launcher.hpp"
#include "gpu/launch/request.hpp"

namespace allfold::gpu {

/// `requests` has one call of each rank of a communicator, in rank order. Launches nothing and
/// returns false if they disagree, which the generic kernel will report, or if the call needs
/// scratch memory.
bool try_single_launch(Launcher& launcher, std::span<const LaunchRequest> requests);

/// The kernel adds 1 to `counter`, unless that is null.
void launch_moves(Launcher& launcher, const Capacity& capacity,
                  std::vector<protocol::ByteMove> moves, std::uint64_t* counter = nullptr);

}  // namespace allfold::gpu

// Calls whose ranks are all at hand. One kernel does the work of all, on their own buffers: no
// scratch memory, no flags, no waiting.
#pragma once

#include <span>
#include <vector>

#include "gpu/device/protocol/block.hpp"
#include "gpu/launch/launcher.hpp"
#include "gpu/launch/request.hpp"

namespace allfold::gpu {

/// `batch` has at most one collective of each rank. This launches those that have all their ranks
/// in it and select a single-launch kernel, and returns the other requests. Those include calls on
/// which the ranks disagree, which the generic kernel will report.
LaunchBatch launch_complete_collectives(Launcher& launcher, LaunchBatch batch);

/// The kernel adds 1 to `counter`, unless that is null.
void launch_moves(Launcher& launcher, const Capacity& capacity,
                  std::vector<protocol::ByteMove> moves, std::uint64_t* counter = nullptr);

}  // namespace allfold::gpu

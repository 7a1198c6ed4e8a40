// Unmapping or unpinning memory waits for every kernel of the process, and holds up its launches
// meanwhile. If one of those kernels waits for a peer, that can be for ever. So it is done at rest:
// while no call of this process is unfinished on a GPU, and none may be in a graph.
#pragma once

#include <functional>
#include <shared_mutex>

namespace allfold::cuda {

/// Held from before a call's kernels are described until its `Sequence` knows of them.
std::shared_lock<std::shared_mutex> hold_launching();

/// Runs `action` unless somebody holds that, and lets nobody take it meanwhile.
void if_none_is_launching(const std::function<void()>& action);

/// Runs `release` now if the process is at rest, or else in a later call of these.
void release_at_rest(std::function<void()> release);
void release_what_is_due();

}  // namespace allfold::cuda

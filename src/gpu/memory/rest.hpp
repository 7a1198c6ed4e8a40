// Freeing, unmapping or unpinning memory waits for every kernel of the process, and holds up its
// launches meanwhile. If one of those kernels waits for a peer, that can be for ever. So it is done
// at rest: while no call of this process is unfinished on a GPU. A thread watches for that moment.
#pragma once

#include <functional>
#include <memory>
#include <shared_mutex>

#include "gpu/runtime/gpu.hpp"

namespace allfold::gpu {

/// Held from before a call's kernels are described until its `Sequence` knows of them.
std::shared_lock<std::shared_mutex> hold_launching();

/// Runs `action` if the process is at rest, and lets nobody launch meanwhile.
void if_at_rest(const std::function<void()>& action);

/// For the library's threads, none of which may be inside CUDA while the process's exit takes it
/// apart. Returns whether it ran `action`.
bool unless_exiting(const std::function<void()>& action);

/// Runs `release` at rest, with `gpu` current. The first form does so at once if it can.
void release_at_rest(const Gpu& gpu, std::function<void()> release);
void release_later(const Gpu& gpu, std::function<void()> release);
/// Has a reference dropped when no call is unfinished, with `gpu` current. That may run the
/// program's code. This calls neither that code nor CUDA.
void drop_later(const Gpu& gpu, std::shared_ptr<const void> object) noexcept;

/// For a caller's thread that may wait for the GPU anyway, as in `cudaFree`.
void drop_now();
void release_now(const Gpu& gpu);

}  // namespace allfold::gpu

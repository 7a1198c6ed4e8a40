// Freeing, unmapping or unpinning memory waits for every kernel of the process, and holds up its
// launches meanwhile. If one of those kernels waits for a peer, that can be for ever. So it is
// deferred until the process is idle, which is while no call of this process is unfinished on a
// GPU. A thread watches for that moment.
#pragma once

#include <functional>
#include <memory>
#include <shared_mutex>

#include "gpu/runtime/gpu.hpp"

namespace allfold::gpu {

/// Held from before a call's kernels are described until its `Sequence` knows of them.
std::shared_lock<std::shared_mutex> hold_launching();

/// Runs `action` if the process is idle, and lets nobody launch meanwhile.
void if_idle(const std::function<void()>& action);

/// For the library's threads, none of which may be inside CUDA while the process's exit takes it
/// apart. Returns whether it ran `action`.
bool unless_exiting(const std::function<void()>& action);

/// Runs `release` when the process is idle, with `gpu` current. The first form does so at once if
/// it can.
void release_when_idle(const GpuDevice& gpu, std::function<void()> release);
void release_later(const GpuDevice& gpu, std::function<void()> release);
/// Has a reference dropped when no call is unfinished, with `gpu` current. That may run the
/// program's code. This calls neither that code nor CUDA.
void drop_later(const GpuDevice& gpu, std::shared_ptr<const void> object) noexcept;

/// Owns what `free` takes, and releases it when the process is idle.
std::shared_ptr<std::byte> freed_when_idle(const GpuDevice& gpu, void* memory,
                                           cudaError_t (*free)(void*));
/// Such memory, which is zeroed: pinned on the host, and on `gpu`. That must be current.
std::shared_ptr<std::byte> allocate_pinned(const GpuDevice& gpu, std::size_t bytes);
std::shared_ptr<std::byte> allocate_on(const GpuDevice& gpu, std::size_t bytes);

/// For a caller's thread that may wait for the GPU anyway, as in `cudaFree`.
void drop_now();
/// Those for `gpu`, or all if it is null.
void release_now(const GpuDevice* gpu);

}  // namespace allfold::gpu

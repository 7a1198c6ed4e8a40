#include "gpu/memory/deferred_free.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "gpu/launch/sequence.hpp"
#include "util/clock.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

using Release = std::pair<const GpuDevice*, std::function<void()>>;

struct DeferredFrees {
  std::shared_mutex launching;
  std::mutex mutex;
  std::condition_variable added;
  std::vector<Release> releases;
  std::vector<std::pair<const GpuDevice*, std::shared_ptr<const void>>> to_drop;
  bool has_thread = false;

  /// Shared by the library's threads while they may be inside CUDA.
  std::shared_mutex exiting;
  bool is_exiting = false;
};

void begin_exit() {
  auto& deferred = per_process<DeferredFrees>();
  const std::lock_guard lock(deferred.exiting);
  deferred.is_exiting = true;
}

void free_when_idle() {
  auto& deferred = per_process<DeferredFrees>();
  std::unique_lock lock(deferred.mutex);
  while (!deferred.releases.empty() || !deferred.to_drop.empty()) {
    const bool has_releases = !deferred.releases.empty();
    lock.unlock();
    bool finished = false;
    const bool ran = unless_exiting([&] {
      finished = Sequence::all_have_finished();
      if (finished && has_releases) if_idle([] { release_now(nullptr); });
    });
    if (!ran) return;
    if (finished) drop_now();
    lock.lock();
    if (has_releases || !finished) deferred.added.wait_for(lock, inspection_period / 4);
  }
  deferred.has_thread = false;
}

/// Needs the lock.
void wake_free_thread(DeferredFrees& deferred) noexcept {
  deferred.added.notify_one();
  if (deferred.has_thread) return;
  try {
    start_thread("allfold-free", free_when_idle).detach();
    deferred.has_thread = true;
  } catch (const std::exception&) {
    // The next addition tries again.
  }
}

}  // namespace

std::shared_lock<std::shared_mutex> hold_launching() {
  return std::shared_lock(per_process<DeferredFrees>().launching);
}

void if_idle(const std::function<void()>& action) {
  // The first look keeps no launch waiting.
  if (!Sequence::all_are_idle()) return;
  const std::unique_lock lock(per_process<DeferredFrees>().launching, std::try_to_lock);
  if (lock && Sequence::all_are_idle()) action();
}

bool unless_exiting(const std::function<void()>& action) {
  // CUDA has started, so this runs before its own handlers.
  [[maybe_unused]] static const int registered = std::atexit(begin_exit);
  auto& deferred = per_process<DeferredFrees>();
  const std::shared_lock lock(deferred.exiting);
  if (!deferred.is_exiting) action();
  return !deferred.is_exiting;
}

void release_when_idle(const GpuDevice& gpu, std::function<void()> release) {
  if_idle([&] {
    const OnGpu on(gpu);
    const RelaxedCapture relaxed;
    std::exchange(release, nullptr)();
  });
  if (release) release_later(gpu, std::move(release));
}

void release_later(const GpuDevice& gpu, std::function<void()> release) {
  auto& deferred = per_process<DeferredFrees>();
  const std::lock_guard lock(deferred.mutex);
  deferred.releases.emplace_back(&gpu, std::move(release));
  wake_free_thread(deferred);
}

void drop_later(const GpuDevice& gpu, std::shared_ptr<const void> object) noexcept {
  auto& deferred = per_process<DeferredFrees>();
  const std::lock_guard lock(deferred.mutex);
  deferred.to_drop.emplace_back(&gpu, std::move(object));
  wake_free_thread(deferred);
}

std::shared_ptr<std::byte> freed_when_idle(const GpuDevice& gpu, void* memory,
                                           cudaError_t (*free)(void*)) {
  return {static_cast<std::byte*>(memory),
          [&gpu, free](std::byte* data) { release_when_idle(gpu, [=] { free(data); }); }};
}

// Padding travels between hosts too, and must not be what the pages once held.
std::shared_ptr<std::byte> allocate_pinned(const GpuDevice& gpu, std::size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped),
        concat("pin ", format_bytes(bytes), " of host memory"));
  return freed_when_idle(gpu, std::memset(memory, 0, bytes), cudaFreeHost);
}

std::shared_ptr<std::byte> allocate_on(const GpuDevice& gpu, std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes),
        concat("allocate ", format_bytes(bytes), " on cuda:", gpu.index()));
  auto owned = freed_when_idle(gpu, memory, cudaFree);
  gpu.fill(owned.get(), bytes, 0);
  return owned;
}

void drop_now() {
  auto& deferred = per_process<DeferredFrees>();
  std::unique_lock lock(deferred.mutex);
  auto dropped = std::exchange(deferred.to_drop, {});
  lock.unlock();
  for (auto& [gpu, object] : dropped) {
    const OnGpu on(*gpu);
    const RelaxedCapture relaxed;
    object.reset();
  }
}

void release_now(const GpuDevice* gpu) {
  auto& deferred = per_process<DeferredFrees>();
  std::vector<Release> due;
  {
    const std::lock_guard lock(deferred.mutex);
    for (Release& release : std::exchange(deferred.releases, {}))
      (gpu == nullptr || release.first == gpu ? due : deferred.releases)
          .push_back(std::move(release));
  }
  for (const auto& [owner, release] : due) {
    const OnGpu on(*owner);
    const RelaxedCapture relaxed;
    release();
  }
}

}  // namespace allfold::gpu

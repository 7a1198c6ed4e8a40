#include "gpu/memory/rest.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "gpu/launch/sequence.hpp"
#include "util/clock.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

struct Release {
  const Gpu* gpu;
  std::function<void()> run;
};

struct Rest {
  std::shared_mutex launching;
  std::mutex mutex;
  std::condition_variable added;
  std::vector<Release> releases;
  std::vector<std::pair<const Gpu*, std::shared_ptr<const void>>> to_drop;
  bool has_thread = false;
};

struct Exit {
  std::shared_mutex mutex;
  bool begun = false;
};

void begin_exit() {
  auto& exit = per_process<Exit>();
  const std::lock_guard lock(exit.mutex);
  exit.begun = true;
}

/// Those for `gpu`, or all if it is null.
void run_releases(const Gpu* gpu) {
  auto& rest = per_process<Rest>();
  std::vector<Release> due;
  {
    const std::lock_guard lock(rest.mutex);
    for (Release& release : std::exchange(rest.releases, {}))
      (gpu == nullptr || release.gpu == gpu ? due : rest.releases).push_back(std::move(release));
  }
  for (const Release& release : due) {
    const OnGpu on(*release.gpu);
    const RelaxedCapture relaxed;
    release.run();
  }
}

void watch_for_rest() {
  auto& rest = per_process<Rest>();
  std::unique_lock lock(rest.mutex);
  while (!rest.releases.empty() || !rest.to_drop.empty()) {
    const bool has_releases = !rest.releases.empty();
    lock.unlock();
    bool finished = false;
    const bool ran = unless_exiting([&] {
      finished = Sequence::all_have_finished();
      if (finished && has_releases) if_at_rest([] { run_releases(nullptr); });
    });
    if (!ran) return;
    if (finished) drop_now();
    lock.lock();
    if (has_releases || !finished) rest.added.wait_for(lock, inspection_period / 4);
  }
  rest.has_thread = false;
}

/// Needs the lock.
void wake_watcher(Rest& rest) noexcept {
  rest.added.notify_one();
  if (rest.has_thread) return;
  try {
    start_thread("allfold-free", watch_for_rest).detach();
    rest.has_thread = true;
  } catch (const std::exception&) {
    // The next addition tries again.
  }
}

}  // namespace

std::shared_lock<std::shared_mutex> hold_launching() {
  return std::shared_lock(per_process<Rest>().launching);
}

void if_at_rest(const std::function<void()>& action) {
  // The first look keeps no launch waiting.
  if (!Sequence::all_at_rest()) return;
  const std::unique_lock lock(per_process<Rest>().launching, std::try_to_lock);
  if (lock && Sequence::all_at_rest()) action();
}

bool unless_exiting(const std::function<void()>& action) {
  // CUDA has started, so this runs before its own handlers.
  [[maybe_unused]] static const int registered = std::atexit(begin_exit);
  auto& exit = per_process<Exit>();
  const std::shared_lock lock(exit.mutex);
  if (!exit.begun) action();
  return !exit.begun;
}

void release_at_rest(const Gpu& gpu, std::function<void()> release) {
  if_at_rest([&] {
    const OnGpu on(gpu);
    const RelaxedCapture relaxed;
    std::exchange(release, nullptr)();
  });
  if (release) release_later(gpu, std::move(release));
}

void release_later(const Gpu& gpu, std::function<void()> release) {
  auto& rest = per_process<Rest>();
  const std::lock_guard lock(rest.mutex);
  rest.releases.push_back({&gpu, std::move(release)});
  wake_watcher(rest);
}

void drop_later(const Gpu& gpu, std::shared_ptr<const void> object) noexcept {
  auto& rest = per_process<Rest>();
  const std::lock_guard lock(rest.mutex);
  rest.to_drop.emplace_back(&gpu, std::move(object));
  wake_watcher(rest);
}

void drop_now() {
  auto& rest = per_process<Rest>();
  std::unique_lock lock(rest.mutex);
  auto dropped = std::exchange(rest.to_drop, {});
  lock.unlock();
  for (auto& [gpu, object] : dropped) {
    const OnGpu on(*gpu);
    const RelaxedCapture relaxed;
    object.reset();
  }
}

void release_now(const Gpu& gpu) { run_releases(&gpu); }

}  // namespace allfold::gpu

#include "cuda/rest.hpp"

#include <mutex>
#include <utility>
#include <vector>

#include "base/process.hpp"
#include "cuda/launcher.hpp"

namespace allfold::cuda {
namespace {

struct Rest {
  std::shared_mutex launching;
  std::mutex mutex;
  std::vector<std::function<void()>> releases;
};

}  // namespace

std::shared_lock<std::shared_mutex> hold_launching() {
  return std::shared_lock(per_process<Rest>().launching);
}

void if_none_is_launching(const std::function<void()>& action) {
  if (const std::unique_lock lock(per_process<Rest>().launching, std::try_to_lock); lock) action();
}

void release_at_rest(std::function<void()> release) {
  {
    auto& rest = per_process<Rest>();
    const std::lock_guard lock(rest.mutex);
    rest.releases.push_back(std::move(release));
  }
  release_what_is_due();
}

void release_what_is_due() {
  auto& rest = per_process<Rest>();
  const std::lock_guard lock(rest.mutex);
  if (rest.releases.empty()) return;
  const RelaxedCapture relaxed;
  if_none_is_launching([&] {
    if (!Sequence::all_at_rest()) return;
    for (const auto& release : std::exchange(rest.releases, {})) release();
  });
}

}  // namespace allfold::cuda

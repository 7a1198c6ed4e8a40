#include "failure_watch.hpp"

#include "gpu.hpp"

namespace allfold::pytorch {
namespace {

struct FailureWatch {
  std::atomic<bool> has_failed{false};
  std::mutex mutex;
  std::vector<std::weak_ptr<GpuOperations>> watched;
};

}  // namespace

void note_failure(ErrorKind kind) {
  using enum ErrorKind;
  if (kind != invalid_argument && kind != usage && kind != aborted)
    per_process<FailureWatch>().has_failed = true;
}

void watch_for_failure(std::weak_ptr<GpuOperations> operations) {
  FailureWatch& watch = per_process<FailureWatch>();
  const std::lock_guard lock(watch.mutex);
  std::erase_if(watch.watched, [](const auto& each) { return each.expired(); });
  watch.watched.push_back(std::move(operations));
}

bool take_failure() {
  FailureWatch& watch = per_process<FailureWatch>();
  std::unique_lock lock(watch.mutex);
  const std::vector<std::weak_ptr<GpuOperations>> watched = watch.watched;
  lock.unlock();
  for (const auto& each : watched) {
    const std::shared_ptr<GpuOperations> operations = each.lock();
    if (!operations) continue;
    for (const auto& gpu : operations->communicators()) {
      const std::optional<Error> error = gpu->comm.error();
      if (error && !gpu->is_failure_noted.exchange(true)) note_failure(error->kind());
    }
  }
  return watch.has_failed.exchange(false);
}

}  // namespace allfold::pytorch

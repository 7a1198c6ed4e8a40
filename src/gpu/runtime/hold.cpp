#include "gpu/runtime/hold.hpp"

#include <utility>

namespace allfold::gpu {

StreamHold::Calling::Calling(StreamHold& hold) : hold_(hold.is_on_ ? &hold : nullptr) {
  if (hold_ != nullptr) hold_->is_calling_ = true;
}

StreamHold::Calling::~Calling() {
  if (hold_ != nullptr) hold_->is_calling_ = false;
}

void StreamHold::Calling::finish() {
  StreamHold* const hold = std::exchange(hold_, nullptr);
  if (hold == nullptr) return;
  hold->is_calling_ = false;
  hold->team_.throw_if_failed();
}

void StreamHold::set(HoldWatcher watcher) {
  const std::lock_guard lock(mutex_);
  is_on_ = watcher != nullptr;
  watcher_.swap(watcher);
  held_since_.reset();
  std::atomic_ref{mailbox_.holding}.store(0);
  std::atomic_ref{mailbox_.hold}.store(is_on_ ? 1 : 0);
}

void StreamHold::watch() {
  if (!team_.failed() || std::atomic_ref{mailbox_.holding}.load() == 0) return;
  std::unique_lock lock(mutex_);
  if (!watcher_) return;
  if (!held_since_) held_since_ = Clock::now();
  const Hold hold{*team_.monitor().failure(), Clock::now() - *held_since_, grace_};
  const HoldWatcher watcher = watcher_;
  lock.unlock();
  if (is_calling_ || !watcher(hold)) set(nullptr);
}

}  // namespace allfold::gpu

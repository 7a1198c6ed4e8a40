// What becomes of a GPU call's output and stream once its communicator has failed.
#include "comm/state.hpp"
#include "gpu/runtime/entry.hpp"

namespace allfold::comm {

void CommunicatorState::set_hold(const HoldWatcher& watcher) const {
  if (!in_own_process()) return;
  const std::lock_guard lock(mutex_);
  if (backend_) backend_->set_hold(watcher);
}

void CommunicatorState::discard_output(const Call& call) const noexcept {
  if (!in_own_process() || !options_.device->is_cuda()) return;
  {
    const std::lock_guard lock(mutex_);
    if (!monitor_ || !backend_ || !monitor_->failed()) return;
    backend_->set_hold(nullptr);
  }
  gpu::fill_output(call, rank_, size_, options_.device->index());
}

void CommunicatorState::throw_failure(const Call& call, const Argument& send,
                                      const Argument& recv) const {
  try {
    backend_->set_hold(nullptr);
    check_memory(call, send, recv);
    discard_output(call);
  } catch (const Error&) {
    // The failure comes first.
  }
  monitor_->throw_if_failed();
}

}  // namespace allfold::comm

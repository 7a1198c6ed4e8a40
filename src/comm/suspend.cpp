// Freeing a communicator's GPU memory for a while.
#include "comm/state.hpp"

namespace allfold::comm {

std::size_t CommunicatorState::gpu_memory_bytes() const {
  const auto held = keep_alive();
  return backend_->gpu_memory_bytes();
}

void CommunicatorState::bootstrap_again(const Signature& signature,
                                        const std::function<void(bootstrap::Bootstrap&)>& steps) {
  const auto watch = [&] { monitor_->throw_if_failed(); };
  const auto take_steps = [&](const bootstrap::Rendezvous& rendezvous,
                              const bootstrap::Watch& watch_ranks) {
    bootstrap::Bootstrap bootstrap(rendezvous, monitor_->timeout(), watch_ranks, settings_);
    bootstrap.run([&] {
      steps(bootstrap);
      // Otherwise the ranks of a host that finishes first would count as lost on the others.
      bootstrap.finish();
    });
  };
  const Call call{.kind = signature.kind(), .signature = signature};
  try {
    backend_->split({id_, {monitor_->record(signature), 0, signature}, 0, 0, watch, take_steps});
  } catch (...) {
    progress_.fail(call);
    backend_->notice_failure();
    throw;
  }
  progress_.finish(call);
}

void CommunicatorState::suspend() {
  const CallLock call_lock(*this);
  if (is_suspended()) throw UsageError("suspend: the communicator is already suspended");
  drain();
  monitor_->throw_if_failed();
  if (backend_->gpu_memory_bytes() != 0) {
    bootstrap_again(Signature::of(CallKind::suspend),
                    [&](bootstrap::Bootstrap& bootstrap) { backend_->suspend(bootstrap); });
  }
  is_suspended_.store(true);
}

void CommunicatorState::resume() {
  const CallLock call_lock(*this);
  if (!is_suspended()) throw UsageError("resume: the communicator is not suspended");
  monitor_->throw_if_failed();
  std::optional<Error> shortage;
  if (backend_->gpu_memory_bytes() != 0) {
    bootstrap_again(Signature::of(CallKind::resume), [&](bootstrap::Bootstrap& bootstrap) {
      shortage = backend_->resume(bootstrap);
    });
  }
  if (shortage) shortage->raise();
  is_suspended_.store(false);
}

}  // namespace allfold::comm

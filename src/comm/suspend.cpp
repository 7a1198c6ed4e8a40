// Freeing a communicator's GPU memory for a while.
#include "comm/member.hpp"
#include "core/failure.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::comm {

std::size_t Member::gpu_memory_bytes() const {
  const auto held = hold();
  return backend_->gpu_memory_bytes();
}

void Member::meet_again(const Signature& signature,
                        const std::function<void(bootstrap::Rendezvous&)>& steps) {
  const StandardDescriptorGuard guard;
  const auto watch = [&] { session_->throw_if_failed(); };
  const auto take_steps = [&](const bootstrap::Place& place) {
    bootstrap::Rendezvous rendezvous(place.id, size_, rank_, session_->timeout(), place.watch);
    try {
      steps(rendezvous);
    } catch (...) {
      rendezvous.fail(as_seen_by_peers(std::current_exception(), rank_));
      throw;
    }
  };
  const Call call{.kind = signature.kind(), .signature = signature};
  try {
    health::split(*session_, id_, {session_->record(signature), 0, signature}, 0, 0, watch,
                  take_steps);
  } catch (...) {
    progress_.miss(call);
    backend_->notice_failure();
    throw;
  }
  progress_.finish(call);
}

void Member::suspend() {
  const Turn turn(*this);
  if (is_suspended()) throw UsageError("suspend: the communicator is already suspended");
  drain();
  session_->throw_if_failed();
  if (backend_->gpu_memory_bytes() != 0) {
    meet_again(suspend_signature,
               [&](bootstrap::Rendezvous& rendezvous) { backend_->suspend(rendezvous); });
  }
  is_suspended_.store(true);
}

void Member::resume() {
  const Turn turn(*this);
  if (!is_suspended()) throw UsageError("resume: the communicator is not suspended");
  session_->throw_if_failed();
  std::optional<Error> shortage;
  if (backend_->gpu_memory_bytes() != 0) {
    meet_again(resume_signature,
               [&](bootstrap::Rendezvous& rendezvous) { shortage = backend_->resume(rendezvous); });
  }
  if (shortage) shortage->raise();
  is_suspended_.store(false);
}

}  // namespace allfold::comm

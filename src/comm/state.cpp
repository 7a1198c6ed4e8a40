// A communicator's calls and its end. joining.cpp has its beginning.
#include "comm/state.hpp"

#include <thread>

#include "comm/fused_norm.hpp"
#include "comm/group.hpp"
#include "comm/options.hpp"
#include "comm/submit.hpp"
#include "core/failure.hpp"

namespace allfold::comm {

CommunicatorState::CommunicatorState(const Options& options)
    : options_(resolve(options, settings_)) {}

CommunicatorState::~CommunicatorState() {
  if (in_own_process()) {
    leave_trace();
    return;
  }
  // A forked child has none of the threads, and must not tell the peers that this rank has left.
  static_cast<void>(backend_.release());
  static_cast<void>(monitor_.release());
  static_cast<void>(new (std::nothrow) auto(std::move(digest_memory_)));
}

void CommunicatorState::refuse_use() const {
  if (!in_own_process()) {
    throw UsageError(
        "this communicator belongs to the parent process; a forked child must make its own");
  }
  const Lifecycle stage = lifecycle_.load();
  if (stage == Lifecycle::pending)
    throw UsageError("this communicator is not ready until its group ends");
  if (stage != Lifecycle::ended)
    throw UsageError("another thread is in a call on this communicator");
  const std::lock_guard lock(mutex_);
  if (last_error_ && !has_joined_.load()) last_error_->raise();
  throw UsageError("this communicator has been destroyed");
}

void CommunicatorState::refuse_memory(CallKind kind, const InvalidArgumentError& error) {
  throw InvalidArgumentError(concat(kind, ": ", error.what()));
}

void CommunicatorState::refuse_while_suspended(CallKind kind) {
  throw UsageError(concat(kind, ": the communicator is suspended; resume it first"));
}

void CommunicatorState::end_call_that_throws(const Call& call) {
  const bool has_begun = call.number != 0;
  if (has_begun && is_refusal(std::current_exception())) {
    monitor_->retract(call);
  } else if (has_begun) {
    progress_.fail(call);
    fail(std::current_exception());
  }
  backend_->end_call(call, true);
}

void CommunicatorState::run_hooks_only(Call& call) const {
  try {
    backend_->begin_call(call);
  } catch (const Error&) {
    // The communicator's failure comes first.
  }
  backend_->end_call(call, true);
}

void CommunicatorState::discard_output_if_failed(Call& call) try {
  const CallLock call_lock(*this);
  if (monitor_->failed()) run_hooks_only(call);
} catch (const Error&) {
  // This is the communicator that could not be used.
}

void CommunicatorState::throw_failure(Call& call, const Argument& send,
                                      const Argument& recv) const {
  try {
    backend_->set_hold(nullptr);
    check_memory(call, send, recv);
    run_hooks_only(call);
  } catch (const Error&) {
    // The failure comes first.
  }
  monitor_->throw_if_failed();
}

void CommunicatorState::set_hold(const HoldWatcher& watcher) const {
  if (!in_own_process()) return;
  const std::lock_guard lock(mutex_);
  if (backend_) backend_->set_hold(watcher);
}

void CommunicatorState::check_retry(Call& call) {
  if (!retry_check_->is_armed()) return;
  const std::optional<Error> error = retry_check_->check(call, progress_.calls() + 1);
  if (!retry_check_->is_armed()) catch_up_call_ = progress_.calls() + 1;
  if (!error) return;
  progress_.fail(call);
  monitor_->fail(*error);
  backend_->notice_failure();
  run_hooks_only(call);
  monitor_->named(*error).raise();
}

RetryCheck::ParentHistory CommunicatorState::history_for_shrink(const std::vector<int>& members) {
  Position position = progress_.position();
  std::uint64_t calls = progress_.calls();
  if (backend_->kind() == BackendKind::gpu &&
      (monitor_->failed() || !monitor_->lost_ranks().empty())) {
    // Only the GPU knows what has finished, once nothing is left on it.
    backend_->notice_failure();
    drain();
    if (const std::optional<Position> on_gpu = backend_->position()) {
      const Position on_host = std::exchange(position, *on_gpu);
      if (position.failed_call == 0) position.failed_call = on_host.failed_call;
      if (position.failed_collective.kind() == CallKind::none)
        position.failed_collective = on_host.failed_collective;
    }
  }
  if (position.failed_call != 0) calls = position.failed_call - 1;
  const bool inherits = retry_check_ && (retry_check_->is_armed() || calls < catch_up_call_);
  Descendants::Trace trace = descendants_->trace();
  const bool descendant_failed = trace.was_interrupted;
  trace.add(*monitor_);
  return {rank_,
          members,
          monitor_->failed(),
          descendant_failed,
          calls,
          std::move(position),
          std::move(trace.signatures),
          inherits ? retry_check_ : nullptr};
}

void CommunicatorState::fail(const std::exception_ptr& thrown) const {
  monitor_->fail(as_seen_by_peers(thrown, rank_));
  backend_->notice_failure();
}

void CommunicatorState::require_usable(const char* method, const Argument& buffer,
                                       const Stream* stream) const {
  const auto [data, count, type] = buffer.buffer;
  if (count == 0) return;
  if (data == nullptr)
    throw InvalidArgumentError(concat(method, ": buffer is null, but has ", count, " elements"));
  if (const std::string flaw = flaw_in_length(data, count, size_of(type)); !flaw.empty())
    throw InvalidArgumentError(concat(method, ": buffer has ", count, " elements, ", flaw));
  backend_->check_buffer(buffer.name, data, buffer.buffer.bytes(), stream);
}

void CommunicatorState::check_buffer(const char* method, const Argument& buffer,
                                     const Stream* stream) {
  const CallLock call_lock(*this);
  require_usable(method, buffer, stream);
}

Registration CommunicatorState::register_buffer(const Argument& buffer,
                                                const std::shared_ptr<const void>& owner) {
  const CallLock call_lock(*this);
  require_usable("register_buffer", buffer, nullptr);
  return buffer.buffer.count == 0 ? nullptr : backend_->register_buffer(buffer.buffer.data, owner);
}

void CommunicatorState::drain() const {
  try {
    backend_->drain();
  } catch (...) {
    fail(std::current_exception());
    throw;
  }
}

void CommunicatorState::synchronize() {
  const CallLock call_lock(*this);
  drain();
  monitor_->throw_if_failed();
}

void CommunicatorState::check_rank(const char* method, int rank) const {
  if (rank >= 0 && rank < size()) return;
  throw InvalidArgumentError(
      concat(method, ": rank is ", rank, ", but the ranks are 0 to ", size() - 1));
}

int CommunicatorState::host_of(int rank) const {
  check_rank("host_of", rank);
  return hosts_ ? hosts_->of(rank) : 0;
}

Choice CommunicatorState::last_choice() const {
  if (!in_own_process()) refuse_use();
  const std::lock_guard lock(mutex_);
  return backend_ ? backend_->last_choice() : Choice{};
}

std::optional<Error> CommunicatorState::error() const {
  if (!in_own_process()) refuse_use();
  const std::lock_guard lock(mutex_);
  if (!monitor_) return last_error_;
  return monitor_->failure();
}

std::vector<int> CommunicatorState::lost_ranks() const {
  const auto held = keep_alive();
  return monitor_->lost_ranks();
}

std::uint64_t CommunicatorState::hash() const {
  const auto held = keep_alive();
  return monitor_->id();
}

std::vector<Survivor> CommunicatorState::survivors() const {
  if (!has_joined()) refuse_use();
  return survivors_;
}

std::unique_lock<std::mutex> CommunicatorState::keep_alive() const {
  if (!in_own_process()) refuse_use();
  std::unique_lock lock(mutex_);
  if (monitor_) return lock;
  lock.unlock();
  refuse_use();
}

void CommunicatorState::check_source(const char* method, int peer) const {
  if (options_.device->is_cuda())
    throw UsageError(concat(method, ": the communicator is on a GPU"));
  if (peer < 0 || peer >= size()) {
    throw InvalidArgumentError(
        concat(method, ": peer is ", peer, ", but the ranks are 0 to ", size() - 1));
  }
}

std::optional<Error> CommunicatorState::end_of_messages(int peer) const {
  check_source("end_of_messages", peer);
  const auto held = keep_alive();
  return monitor_->failed() ? monitor_->failure() : loss_of_sender(peer);
}

std::optional<Error> CommunicatorState::loss_of_sender(int peer) const {
  // A rank sends before it is lost, so its loss is read before its messages.
  if (peer == rank_ || !monitor_->is_lost(peer)) return std::nullopt;
  if (backend_->has_message(peer) || backend_->may_yet_deliver(peer)) return std::nullopt;
  return monitor_->named(monitor_->loss_error({peer}, {}));
}

bool CommunicatorState::has_message(int peer) const {
  check_source("has_message", peer);
  const auto held = keep_alive();
  monitor_->throw_if_failed();
  if (backend_->has_message(peer)) return true;
  // A rank that has left in good order is no error here.
  const std::optional<Error> loss = loss_of_sender(peer);
  if (loss &&
      (monitor_->board().has_failed(peer) || monitor_->presence(peer) != health::Presence::left))
    loss->raise();
  return false;
}

Seconds CommunicatorState::timeout() const {
  if (!in_own_process()) return *options_.timeout;
  const std::lock_guard lock(mutex_);
  return monitor_ ? monitor_->timeout() : *options_.timeout;
}

void CommunicatorState::set_timeout(Seconds timeout) {
  check_timeout(timeout);
  const auto held = keep_alive();
  monitor_->set_timeout(timeout);
}

void CommunicatorState::abort() {
  if (!in_own_process()) return;
  cancel();
  const std::lock_guard lock(mutex_);
  if (!monitor_) return;
  const int rank = monitor_->rank();
  monitor_->fail(AbortedError(concat("rank ", rank, " aborted the communicator"), {rank}));
  backend_->notice_failure();
}

void CommunicatorState::destroy() {
  if (!in_own_process()) return lifecycle_.store(Lifecycle::ended);
  for (Lifecycle stage = Lifecycle::ready;
       !lifecycle_.compare_exchange_strong(stage, Lifecycle::ended); stage = Lifecycle::ready) {
    if (stage == Lifecycle::ended) return;
    if (stage == Lifecycle::pending) return cancel();
    // Another thread is in a call, which must end before its memory does.
    abort();
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
  try {
    drain();
  } catch (const Error&) {
    // `error()` has it.
  } catch (...) {
    release();
    throw;
  }
  release();
}

void CommunicatorState::abandon(const std::exception_ptr& reason) noexcept {
  release();
  const std::lock_guard lock(mutex_);
  if (reason) last_error_ = as_seen_by_peers(reason, rank_);
  lifecycle_.store(Lifecycle::ended);
}

void CommunicatorState::add_trace(Descendants::Trace& trace) const {
  const std::lock_guard lock(mutex_);
  if (monitor_) trace.add(*monitor_);
}

void CommunicatorState::leave_trace() const noexcept {
  try {
    for (const auto& each : ancestors_) {
      if (const auto ancestor = each.lock(); ancestor && monitor_) ancestor->keep_trace(*monitor_);
    }
  } catch (const std::bad_alloc&) {
    // The communicator must still end.
  }
}

void CommunicatorState::release() {
  leave_trace();
  std::unique_lock lock(mutex_);
  if (monitor_) last_error_ = monitor_->failure();
  offer_.reset();
  const auto digest_memory = std::move(digest_memory_);
  const auto monitor = std::move(monitor_);
  const auto backend = std::move(backend_);
  lock.unlock();
}

}  // namespace allfold::comm

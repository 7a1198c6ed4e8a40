// Running a queue's collectives. reservation.cpp has the places of callbacks.
#include "collective_queue.hpp"

#include "allfold/stand_in.hpp"
#include "errors.hpp"

namespace allfold::pytorch {

void CollectiveWork::notice() {
  if (Reservation::is_in_callback()) return;
  if (const auto queue = queue_.lock()) queue->bursts_.end();
}

void CollectiveWork::block(Milliseconds limit) {
  const auto queue = queue_.lock();
  if (!queue) return;
  CollectiveQueue::Lock lock(queue->shared_.mutex);
  queue->wait(*this, limit, lock);
  queue->request_thread(lock);
}

void CollectiveWork::poll() {
  const auto queue = queue_.lock();
  if (!queue) return;
  const std::lock_guard lock(queue->shared_.mutex);
  queue->mark_awaited(*this);
}

std::shared_ptr<Reservation> CollectiveWork::expect_callbacks() {
  poll();
  return std::make_shared<Reservation>(std::vector{queue_});
}

void CollectiveWork::let_go_first() {
  const auto queue = queue_.lock();
  if (!queue) return;
  CollectiveQueue::Lock lock(queue->shared_.mutex);
  if (position_) queue->move_caller_behind(*position_);
}

CollectiveQueue::CollectiveQueue(Communicator comm, c10::intrusive_ptr<c10d::Store> store,
                                 Milliseconds timeout)
    : comm_(std::move(comm)), store_(std::move(store)), timeout_(timeout) {}

bool CollectiveQueue::try_run(Staging& staging, const Calls& calls, Milliseconds timeout) {
  Lock lock(shared_.mutex);
  if (running_ || !entries_.empty() || failure_ || Reservation::current != nullptr) return false;
  latest_ticket_ = ++shared_.tickets;
  Reservation::without_home = 0;
  bursts_.end();
  start(timeout, true);
  lock.unlock();
  std::exception_ptr failure;
  try {
    execute(staging, calls, true);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  running_.reset();
  changed_.notify_all();
  request_thread(lock);
  stop_if_exited();
  if (failure) std::rethrow_exception(failure);
  return true;
}

void CollectiveQueue::push(const c10::intrusive_ptr<CollectiveWork>& work) {
  Lock lock(shared_.mutex);
  if (failure_) std::rethrow_exception(failure_);
  if (!comm_) throw destroyed_error();
  if (const std::optional<Error> error = comm_.error(); error && !work->is_blocking_)
    error->raise();
  if (!insert(work)) {
    lock.unlock();
    const auto failure = std::make_exception_ptr(UsageError(c10::str(
        "a future's callback on rank ", comm_.rank(),
        " made a collective after later ones of the group had gone ahead, so the ranks may differ "
        "in their order; make it outside the callback, or give callbacks a group of their own")));
    fail(failure);
    std::rethrow_exception(failure);
  }
  work->queue_ = weak_from_this();
  // A callback's turn differs between ranks, and theirs must agree on the bursts.
  if (!work->is_from_callback_) work->burst_ = bursts_.add(work->is_blocking_, work->outputs());
  if (work->burst_ != 0) work->ready_ = Clock::now();
  ++pending_;
  if (work->is_blocking_) return;
  changed_.notify_all();
  request_thread(lock);
}

void CollectiveQueue::exclusively(c10::function_ref<void(Communicator&)> use) {
  Lock lock(shared_.mutex);
  while (pending_ > 0 || running_) {
    const auto last = std::find_if(entries_.rbegin(), entries_.rend(),
                                   [](const QueueEntry& entry) { return entry.work; });
    if (last == entries_.rend()) {
      changed_.wait(lock);
      continue;
    }
    c10::intrusive_ptr<CollectiveWork> work = last->work;
    wait(*work, {}, lock);
    lock.unlock();
    work.reset();
    lock.lock();
  }
  running_ = {Clock::now(), {}, true};
  lock.unlock();
  const auto give_back = c10::make_scope_exit([&] {
    lock.lock();
    running_.reset();
    changed_.notify_all();
    request_thread(lock);
  });
  use(comm_);
}

void CollectiveQueue::set_timeout(Milliseconds timeout) {
  const std::lock_guard lock(shared_.mutex);
  timeout_ = timeout;
  if (!running_) return;
  running_->timeout = {};
  if (running_->is_timed) use_timeout();
}

void CollectiveQueue::mark_awaited(CollectiveWork& work) {
  if (!work.position_ || std::exchange(work.is_awaited_, true)) return;
  ++awaited_;
  if (!running_ || std::exchange(running_->is_timed, true)) return;
  use_timeout();
}

void CollectiveQueue::start(Milliseconds timeout, bool is_timed) {
  ++started_;
  running_ = {is_timed ? Clock::time_point{} : Clock::now(), timeout, is_timed};
  use_timeout();
}

void CollectiveQueue::use_timeout() {
  Seconds timeout = effective_timeout(running_->timeout, timeout_);
  if (!running_->is_timed) {
    timeout = no_timeout;
  } else if (running_->since != Clock::time_point{}) {
    // The communicator counts from the start of the call, when nobody was waiting yet.
    const Seconds unawaited = Clock::now() - running_->since;
    if (unawaited > timeout / 4) timeout += unawaited;
  }
  if (timeout == timeout_in_use_) return;
  try {
    comm_.set_timeout(timeout);
    timeout_in_use_ = timeout;
  } catch (const UsageError&) {
    // It has been destroyed, and the call will say so.
  }
}

void CollectiveQueue::wait(CollectiveWork& work, Milliseconds limit, Lock& lock) {
  mark_awaited(work);
  if (work.position_) move_caller_behind(*work.position_);
  const bool is_limited = limit > Milliseconds::zero();
  const Clock::time_point start = Clock::now();
  while (!work.has_ended()) {
    if (!is_limited && run_next(lock)) continue;
    if (is_exiting() && !running_ && !entries_.empty() && entries_.front().reservation) {
      // Its callback may never run.
      drop_first_place();
      continue;
    }
    const Seconds left = is_limited ? Seconds{limit} - Seconds{Clock::now() - start} : no_timeout;
    if (left <= Seconds{}) return;
    if (!running_ && !has_thread_ && pending_ > 0) {
      request_thread(lock);
      lock.lock();
    } else {
      work.ended_.wait_for(lock, std::min(left, is_exiting() ? Seconds{0.01} : no_timeout));
    }
  }
}

bool CollectiveQueue::run_next(Lock& lock) {
  if (running_ || entries_.empty() || !entries_.front().work) return false;
  c10::intrusive_ptr<CollectiveWork> work = entries_.front().work;
  const bool is_first_of_callbacks =
      work->is_from_callback_ && !std::exchange(callbacks_make_calls_, true);
  const std::optional<std::uint64_t> label = label_to_check(*work);
  const std::uint64_t index = started_;
  start(work->timeout_, awaited_ > 0);
  stall_ = {};
  std::exception_ptr failure = failure_;
  lock.unlock();
  try {
    if (!failure && is_first_of_callbacks) check_that_nobody_passed(index);
    if (!failure && label) check_label(*label);
  } catch (...) {
    fail(failure = std::current_exception());
  }
  Adapter::set_burst(comm_, work->burst_, work->ready_);
  try {
    if (!failure) execute(work->staging(), work->calls_, work->is_blocking_);
  } catch (...) {
    failure = std::current_exception();
  }
  Adapter::set_burst(comm_, 0, Clock::time_point{});
  work->end(failure);
  lock.lock();
  entries_.erase(*std::exchange(work->position_, std::nullopt));
  --pending_;
  awaited_ -= work->is_awaited_ ? 1 : 0;
  running_.reset();
  lock.unlock();
  work->ended_.notify_all();
  changed_.notify_all();
  // Letting go of a tensor may take the GIL.
  stop_if_exited();
  work.reset();
  lock.lock();
  return true;
}

void CollectiveQueue::execute(Staging& staging, const Calls& calls, bool is_blocking) {
  try {
    staging.copy_in();
    calls(comm_, {});
    staging.copy_out();
  } catch (const Error& error) {
    const bool is_refusal = is_blocking && error.kind() == ErrorKind::invalid_argument;
    if (!comm_) throw destroyed_error();
    if (!is_refusal && !comm_.error()) fail(std::current_exception());
    const std::lock_guard lock(shared_.mutex);
    if (failure_) std::rethrow_exception(failure_);
    throw;
  } catch (...) {
    // The other ranks must not take this rank's next call for this one.
    fail(std::current_exception());
    throw;
  }
}

void CollectiveQueue::fail(const std::exception_ptr& failure) {
  if (const std::lock_guard lock(shared_.mutex); !failure_) failure_ = failure;
  comm_.abort();
}

void CollectiveQueue::request_thread(Lock& lock) {
  const bool is_needed = pending_ > 0 && !running_ && !std::exchange(has_thread_, true);
  lock.unlock();
  if (is_needed) in_background([queue = shared_from_this()] { queue->serve(); });
}

void CollectiveQueue::serve() {
  Lock lock(shared_.mutex);
  // Whoever else is running a collective calls for a thread afterwards.
  while (pending_ > 0 && !running_) {
    if (!run_next(lock)) watch_callback(lock);
  }
  has_thread_ = false;
}

}  // namespace allfold::pytorch

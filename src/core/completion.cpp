#include "core/completion.hpp"

#include <deque>

#include "allfold/error.hpp"
#include "allfold/group.hpp"

namespace allfold {
namespace {

/// Runs callbacks in order, on a thread that ends when it has been idle for a while.
class CallbackThread {
 public:
  void post(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    posted_.notify_one();
    if (std::exchange(running_, true)) return;
    lock.unlock();
    try {
      start_thread("allfold-done", [this] { serve(std::chrono::seconds{1}); }).detach();
    } catch (const ResourceError&) {
      serve({});
    }
  }

 private:
  void serve(std::chrono::seconds idle_limit) {
    std::unique_lock lock(mutex_);
    while (posted_.wait_for(lock, idle_limit, [&] { return !tasks_.empty(); })) {
      auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
    }
    running_ = false;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
  bool running_ = false;
};

}  // namespace

void Completion::finish_part(const std::exception_ptr& failure) {
  std::unique_lock lock(mutex_);
  if (!failure_) failure_ = failure;
  if (--parts_ > 0) return;
  finished_.notify_all();
  if (callbacks_.empty()) return;
  std::function<void()> task = [callbacks = std::move(callbacks_), outcome = failure_] {
    for (const Callback& callback : callbacks) callback(outcome);
  };
  lock.unlock();
  per_process<CallbackThread>().post(std::move(task));
}

bool Completion::done() const {
  if (process_ != process_token()) return true;
  const std::lock_guard lock(mutex_);
  return parts_ == 0;
}

bool Completion::wait_until(Clock::time_point deadline) const {
  refuse_after_fork();
  std::unique_lock lock(mutex_);
  if (const Clock::time_point now = Clock::now(); now < deadline && awaited_since_ == 0)
    awaited_since_ = to_nanoseconds(now);
  const auto next_check = [&] { return std::min(deadline, Clock::now() + inspection_period); };
  while (!finished_.wait_until(lock, next_check(), [&] { return parts_ == 0; })) {
    if (Clock::now() >= deadline) return false;
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
  if (failure_) std::rethrow_exception(failure_);
  return true;
}

void Completion::on_done(Callback callback) {
  refuse_after_fork();
  std::unique_lock lock(mutex_);
  if (parts_ > 0) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback(failure_);
}

void Completion::join_burst(const BurstPlace& place,
                            const std::shared_ptr<std::atomic<bool>>& is_over) {
  ready_.store(place.ready, std::memory_order_relaxed);
  burst_.store(place.burst, std::memory_order_release);
  if (burst_ends_.empty() || burst_ends_.back() != is_over) burst_ends_.push_back(is_over);
}

void Completion::end_bursts() const {
  for (const auto& is_over : burst_ends_) is_over->store(true, std::memory_order_relaxed);
}

void Completion::refuse_after_fork() const {
  if (process_ != process_token()) throw UsageError("this request belongs to the parent process");
}

Completion& Request::noticed() const {
  completion_->end_bursts();
  return *completion_;
}

bool Request::done() const { return !completion_ || noticed().done(); }

void Request::wait() const {
  if (completion_) noticed().wait_until(Clock::time_point::max());
}

bool Request::wait_for(std::chrono::duration<double> limit) const {
  return !completion_ ||
         noticed().wait_until(deadline_after(limit > Seconds{} ? limit : Seconds{}));
}

void Request::on_done(std::function<void(std::exception_ptr)> callback) const {
  if (completion_) return noticed().on_done(std::move(callback));
  callback(nullptr);
}

}  // namespace allfold

#include "cpu/worker.hpp"

#include "core/failure.hpp"
#include "cpu/executor.hpp"

namespace allfold::cpu {

Worker::~Worker() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  ordered_.notify_one();
  thread_.join();
}

void Worker::submit(const Call& call, std::shared_ptr<Completion> completion) {
  if (!thread_.joinable()) thread_ = start_thread("allfold-calls", [this] { serve(); });
  {
    const std::lock_guard lock(mutex_);
    inbox_.push_back(std::make_shared<Order>(Order{call, std::move(completion)}));
    ++pending_;
    news_.store(true);
  }
  ordered_.notify_one();
  engine_.wake(engine_.rank);
}

void Worker::drain(bool interruptible) {
  std::unique_lock lock(mutex_);
  while (!drained_.wait_for(lock, inspection_period, [&] { return !busy(); })) {
    lock.unlock();
    if (interruptible) check_interrupt();
    lock.lock();
  }
}

void Worker::serve() {
  Executor executor(std::pmr::new_delete_resource(), &news_);
  for (;;) {
    std::unique_lock lock(mutex_);
    ordered_.wait(lock, [&] { return !executor.idle() || !inbox_.empty() || closing_; });
    if (executor.idle() && inbox_.empty()) return;
    const auto orders = std::exchange(inbox_, {});
    news_.store(false);
    lock.unlock();
    for (const auto& order : orders) {
      try {
        executor.add(engine_, order->call,
                     [this, order](const std::exception_ptr& failure) { finish(*order, failure); });
      } catch (const std::bad_alloc&) {
        engine_.give_up(as_seen_by_peers(std::current_exception(), engine_.team.monitor().rank()));
        finish(*order, std::make_exception_ptr(ResourceError("ran out of memory for a call")));
      }
    }
    try {
      executor.run();
    } catch (const std::exception&) {
      // Each call's completion has it.
    }
  }
}

void Worker::finish(const Order& order, const std::exception_ptr& failure) {
  order.completion->finish_part(failure);
  const std::lock_guard lock(mutex_);
  if (--pending_ == 0) drained_.notify_all();
}

}  // namespace allfold::cpu

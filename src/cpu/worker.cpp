#include "cpu/worker.hpp"

#include "cpu/executor.hpp"

namespace allfold::cpu {

BackgroundWorker::~BackgroundWorker() {
  std::unique_lock lock(mutex_);
  drained_.wait(lock, [&] { return !has_thread_; });
}

void BackgroundWorker::submit(const Call& call, std::shared_ptr<Completion> completion) {
  if (!pool_) pool_ = ThreadPool::get();
  {
    const std::lock_guard lock(mutex_);
    if (!has_thread_) pool_->run([this] { serve(); });
    has_thread_ = true;
    inbox_.push_back(std::make_shared<BackgroundCall>(BackgroundCall{call, std::move(completion)}));
    inbox_.back()->call.completion = inbox_.back()->completion.get();
    ++pending_;
    has_new_calls_.store(true);
  }
  engine_.wake(engine_.rank);
}

void BackgroundWorker::drain(bool interruptible) {
  std::unique_lock lock(mutex_);
  while (!drained_.wait_for(lock, inspection_period, [&] { return !busy(); })) {
    lock.unlock();
    if (interruptible) check_interrupt();
    lock.lock();
  }
}

void BackgroundWorker::serve() {
  Executor executor(std::pmr::new_delete_resource(), &has_new_calls_);
  for (;;) {
    std::unique_lock lock(mutex_);
    if (executor.idle() && inbox_.empty()) {
      has_thread_ = false;
      return drained_.notify_all();
    }
    const auto submitted = std::exchange(inbox_, {});
    has_new_calls_.store(false);
    lock.unlock();
    for (const auto& background : submitted) {
      try {
        executor.add(engine_, background->call,
                     [this, background](const std::exception_ptr& failure) {
                       finish(*background, failure);
                     });
      } catch (const std::bad_alloc&) {
        engine_.give_up(std::current_exception());
        finish(*background, std::make_exception_ptr(ResourceError("ran out of memory for a call")));
      }
    }
    try {
      executor.run();
    } catch (const std::exception&) {
      // Each call's completion has it.
    }
  }
}

void BackgroundWorker::finish(const BackgroundCall& background, const std::exception_ptr& failure) {
  background.completion->finish_part(failure);
  const std::lock_guard lock(mutex_);
  if (--pending_ == 0) drained_.notify_all();
}

}  // namespace allfold::cpu

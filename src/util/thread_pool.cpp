#include "util/thread_pool.hpp"

#include <utility>

#include "util/process.hpp"

namespace allfold {

std::shared_ptr<ThreadPool> ThreadPool::get() {
  auto& [mutex, current] = per_process<Guarded<std::weak_ptr<ThreadPool>>>();
  const std::lock_guard lock(mutex);
  std::shared_ptr<ThreadPool> pool = current.lock();
  if (!pool) current = pool = std::make_shared<ThreadPool>();
  return pool;
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    is_ending_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  if (retired_.joinable()) retired_.join();
}

void ThreadPool::run(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    if (tasks_.size() >= idle_) {
      Threads added(1);
      added.front() = start_thread("allfold-calls", [this, self = added.begin()] { serve(self); });
      threads_.splice(threads_.end(), added);
      ++idle_;
    }
    tasks_.push_back(std::move(task));
  }
  changed_.notify_one();
}

void ThreadPool::serve(Threads::iterator self) {
  constexpr std::chrono::seconds time_to_retire{1};
  const auto is_needed = [this] { return is_ending_ || !tasks_.empty(); };
  std::unique_lock lock(mutex_);
  for (;; ++idle_) {
    // The last one stays.
    if (!changed_.wait_for(lock, time_to_retire, is_needed) && threads_.size() == 1)
      changed_.wait(lock, is_needed);
    --idle_;
    if (tasks_.empty()) break;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
  if (is_ending_) return;
  std::thread earlier = std::exchange(retired_, std::move(*self));
  threads_.erase(self);
  lock.unlock();
  if (earlier.joinable()) earlier.join();
}

}  // namespace allfold

// The threads that run the non-blocking calls of all of a process's communicators.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

namespace allfold {

class ThreadPool {
 public:
  /// That of this process. Its threads end once nobody holds it.
  static std::shared_ptr<ThreadPool> get();

  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// The task gets a thread to itself, so it may wait for any other. It must not throw. Throws
  /// ResourceError if no thread can be started.
  void run(std::function<void()> task);

 private:
  using Threads = std::list<std::thread>;

  void serve(Threads::iterator self);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  Threads threads_;
  /// The latest thread to have ended for want of tasks. The next one joins it.
  std::thread retired_;
  /// The threads that are in no task.
  std::size_t idle_ = 0;
  bool is_ending_ = false;
};

}  // namespace allfold

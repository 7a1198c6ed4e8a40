// How the manager's threads start, sleep and hand each other work.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "util/clock.hpp"

namespace allfold::keyed {

/// The manager that this thread works for, if any.
inline thread_local const void* owning_manager = nullptr;

/// `start_thread` for a thread that works for `manager`. Throws ResourceError.
std::thread start_manager_thread(const void* manager, const char* name, std::function<void()> body);

/// An auto-reset event. Any thread may notify it, and one thread waits for it.
class WakeEvent {
 public:
  void notify();
  /// Returns at once if it has been notified since the last wait.
  void wait(Clock::time_point deadline = Clock::time_point::max());

 private:
  std::atomic<bool> is_set_{false};
  std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};

/// Work for one thread, which takes all that has piled up at once.
template <class Item>
class BlockingQueue {
 public:
  void put(Item item) {
    {
      const std::lock_guard lock(mutex_);
      items_.push_back(std::move(item));
    }
    wake_event_.notify();
  }

  void close() {
    closed_ = true;
    wake_event_.notify();
  }

  /// Waits for work. Empty once the queue is closed and has none.
  std::vector<Item> take() {
    for (;; wake_event_.wait()) {
      const bool closed = closed_;
      const std::lock_guard lock(mutex_);
      if (closed || !items_.empty()) return std::exchange(items_, {});
    }
  }

 private:
  std::mutex mutex_;
  std::vector<Item> items_;
  std::atomic<bool> closed_{false};
  WakeEvent wake_event_;
};

}  // namespace allfold::keyed

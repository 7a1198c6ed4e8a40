// How the manager's threads start, sleep and hand each other work.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace allfold::keyed {

using Clock = std::chrono::steady_clock;

/// The manager that this thread works for, if any.
inline thread_local const void* employer = nullptr;

/// A thread that takes none of the application's signals. Throws ResourceError.
std::thread hire(const void* manager, const char* name, std::function<void()> body);

/// Any thread rings, and one waits.
class Doorbell {
 public:
  void ring();
  /// Returns at once if it has rung since the last wait.
  void wait(Clock::time_point deadline = Clock::time_point::max());

 private:
  std::atomic<bool> rung_{false};
  std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};

/// Work for one thread, which takes all that has piled up at once.
template <class Item>
class Tray {
 public:
  void put(Item item) {
    {
      const std::lock_guard lock(mutex_);
      items_.push_back(std::move(item));
    }
    bell_.ring();
  }

  void close() {
    closed_ = true;
    bell_.ring();
  }

  /// Waits for work. Empty once the tray is closed and has none.
  std::vector<Item> take() {
    for (;; bell_.wait()) {
      const bool closed = closed_;
      const std::lock_guard lock(mutex_);
      if (closed || !items_.empty()) return std::exchange(items_, {});
    }
  }

 private:
  std::mutex mutex_;
  std::vector<Item> items_;
  std::atomic<bool> closed_{false};
  Doorbell bell_;
};

}  // namespace allfold::keyed

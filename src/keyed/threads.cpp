#include "keyed/threads.hpp"

#include "util/process.hpp"

namespace allfold::keyed {

std::thread start_manager_thread(const void* manager, const char* name,
                                 std::function<void()> body) {
  return start_thread(name, [manager, body = std::move(body)] {
    owning_manager = manager;
    body();
  });
}

void WakeEvent::notify() {
  if (is_set_.exchange(true) || !asleep_) return;
  // Once the lock has been free, the sleeper is either waiting or has yet to look.
  { const std::lock_guard lock(mutex_); }
  woken_.notify_one();
}

void WakeEvent::wait(Clock::time_point deadline) {
  // Work comes in bursts, and a wake-up costs the notifier more than many submissions.
  const Clock::time_point spin_until = Clock::now() + std::chrono::microseconds{50};
  while (!is_set_ && Clock::now() < spin_until) std::this_thread::yield();
  if (is_set_.exchange(false)) return;
  std::unique_lock lock(mutex_);
  asleep_ = true;
  const auto is_set = [&] { return is_set_.exchange(false); };
  if (deadline == Clock::time_point::max()) {
    woken_.wait(lock, is_set);
  } else {
    woken_.wait_until(lock, deadline, is_set);
  }
  asleep_ = false;
}

}  // namespace allfold::keyed

#include "keyed/threads.hpp"

#include <pthread.h>

#include <csignal>
#include <system_error>

#include "keyed/fault.hpp"

namespace allfold::keyed {

std::thread start_manager_thread(const void* manager, const char* name,
                                 std::function<void()> body) {
  // A new thread inherits its creator's mask.
  struct Mask {
    ~Mask() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } mask{};
  sigset_t everything;
  sigfillset(&everything);
  pthread_sigmask(SIG_SETMASK, &everything, &mask.before);
  try {
    return std::thread([=, body = std::move(body)] {
      owning_manager = manager;
      // In a library that was loaded late, a thread's first exception allocates or aborts.
      static_cast<void>(std::current_exception());
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw ResourceError(words("could not start the thread ", name, ": ", error.what()));
  }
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

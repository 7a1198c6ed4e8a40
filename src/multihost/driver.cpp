#include "multihost/driver.hpp"

#include <sched.h>

#include "util/process.hpp"

namespace allfold::multihost {

void drive(std::span<MultihostEngine* const> engines, const std::function<bool()>& done) {
  // Nothing wakes a rank here, so it sleeps for a small part of the time that it has waited.
  constexpr std::chrono::milliseconds time_awake{1};
  constexpr std::chrono::milliseconds longest_nap{2};
  constexpr int nap_fraction = 16;
  Clock::time_point last_move = Clock::now();
  for (Clock::time_point next_check = last_move + inspection_period; !done();) {
    bool moved = false;
    for (MultihostEngine* engine : engines) moved |= engine->advance();
    const Clock::time_point now = Clock::now();
    if (now >= next_check) {
      check_interrupt();
      next_check = Clock::now() + inspection_period;
    }
    if (moved) {
      last_move = now;
    } else if (now - last_move < time_awake) {
      sched_yield();
    } else {
      std::this_thread::sleep_for(
          std::min<Clock::duration>((now - last_move) / nap_fraction, longest_nap));
    }
  }
}

void BackgroundDriver::finish() {
  std::unique_lock lock(mutex_);
  ending_ = true;
  lock.unlock();
  woken_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void BackgroundDriver::wake() {
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable()) thread_ = start_thread("allfold-net", [this] { run(); });
  woken_.notify_one();
}

void BackgroundDriver::run() {
  const std::array engines{&engine_};
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    woken_.wait(lock, [&] { return ending_ || engine_.busy(); });
    if (!engine_.busy()) return;
    lock.unlock();
    drive(engines, [&] { return !engine_.busy(); });
  }
}

}  // namespace allfold::multihost

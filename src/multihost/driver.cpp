#include "multihost/driver.hpp"

#include "util/back_off.hpp"
#include "util/process.hpp"

namespace allfold::multihost {

void drive(std::span<MultihostEngine* const> engines, const std::function<bool()>& done) {
  // Nothing wakes a rank here, so it sleeps for a small part of the time that it has waited.
  constexpr BackOff back_off{.yield_until = std::chrono::milliseconds{1},
                             .sleep_divisor = 16,
                             .longest_sleep = std::chrono::milliseconds{2}};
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
    } else {
      back_off.pause(now - last_move);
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

#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "util/clock.hpp"

namespace allfold::gpu {

/// Polls `done` on the caller's thread: hard at first, then with sleeps that are short beside the
/// time waited so far. Calls `inspect(start)` each `inspection_period`, which may throw.
template <class Done, class Inspect>
void poll_until(const Done& done, const Inspect& inspect) {
  using namespace std::chrono_literals;
  if (done()) return;
  const Clock::time_point start = Clock::now();
  Clock::time_point next_inspection = start + inspection_period;
  while (!done()) {
    const Clock::time_point now = Clock::now();
    if (now >= next_inspection) {
      inspect(start);
      next_inspection = now + inspection_period;
    }
    if (now - start > 1ms) {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 32, 1ms));
    } else if (now - start > 30us) {
      std::this_thread::yield();
    }
  }
}

}  // namespace allfold::gpu

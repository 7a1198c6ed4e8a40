// Waiting for something that wakes nobody when it happens.
#pragma once

#include <algorithm>
#include <thread>

#include "util/clock.hpp"

namespace allfold {

/// How a thread pauses between two polls. It spins, then yields, and then sleeps for a share of the
/// time that it has waited, so that a sleep never adds much to the wait.
struct BackOff {
  Clock::duration spin_until{};
  Clock::duration yield_until{};
  /// A sleep takes `shortest_sleep + waited / sleep_divisor`, and at most `longest_sleep`.
  Clock::duration shortest_sleep{};
  int sleep_divisor = 1;
  Clock::duration longest_sleep{};

  /// Always sleeps for `period`.
  static constexpr BackOff every(Clock::duration period) {
    return {.shortest_sleep = period, .longest_sleep = period};
  }

  void pause(Clock::duration waited) const {
    if (waited >= yield_until) {
      std::this_thread::sleep_for(std::min(shortest_sleep + waited / sleep_divisor, longest_sleep));
    } else if (waited >= spin_until) {
      std::this_thread::yield();
    }
  }
};

/// For what takes microseconds as a rule, such as work on a GPU.
inline constexpr BackOff spin_then_sleep{.spin_until = std::chrono::microseconds{30},
                                         .yield_until = std::chrono::milliseconds{1},
                                         .sleep_divisor = 32,
                                         .longest_sleep = std::chrono::milliseconds{1}};

/// For what other ranks may take long to do, such as joining a split.
inline constexpr BackOff growing_sleeps{.shortest_sleep = std::chrono::microseconds{10},
                                        .sleep_divisor = 4,
                                        .longest_sleep = std::chrono::milliseconds{5}};

/// Polls `done` on the caller's thread. Every `inspection_period` it calls `inspect` with the time
/// at which the wait began. `inspect` may throw to end the wait.
template <class Done, class Inspect>
void poll_until(const BackOff& back_off, const Done& done, const Inspect& inspect) {
  if (done()) return;
  const Clock::time_point start = Clock::now();
  Clock::time_point next_inspection = start + inspection_period;
  while (!done()) {
    const Clock::time_point now = Clock::now();
    if (now >= next_inspection) {
      inspect(start);
      next_inspection = now + inspection_period;
    }
    back_off.pause(now - start);
  }
}

template <class Done>
void poll_until(const BackOff& back_off, const Done& done) {
  poll_until(back_off, done, [](Clock::time_point) {});
}

}  // namespace allfold

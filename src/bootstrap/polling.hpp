// The more ranks share a host, the less often each looks at the others while it waits.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "util/back_off.hpp"
#include "util/clock.hpp"

namespace allfold::bootstrap {

/// `inspection_period` for up to 16 ranks. Even the longest lets a death be named within a second.
constexpr std::chrono::milliseconds inspection_period_for(int ranks) {
  return inspection_period * std::clamp((ranks + 15) / 16, 1, 10);
}

/// As `poll_until` with `growing_sleeps`, but for ranks whose inspection period is `period`.
template <class Done, class Inspect>
void poll_ranks_until(std::chrono::milliseconds period, const Done& done, const Inspect& inspect) {
  const auto extra = period - inspection_period;
  const auto factor = period / inspection_period;
  BackOff back_off = growing_sleeps;
  back_off.shortest_sleep *= factor * factor * factor;
  back_off.longest_sleep += extra;
  Clock::time_point last{};
  poll_until(back_off, done, [&](Clock::time_point start) {
    if (Clock::now() - std::max(start, last) < extra) return;
    last = Clock::now();
    inspect(start);
  });
}

/// In shared memory: when any rank last did some work on behalf of all.
class SharedTimer {
 public:
  void restart(std::int64_t now) { start_.store(now); }
  /// True for one caller in each interval.
  bool restart_if_expired(std::chrono::nanoseconds interval) {
    std::int64_t start = start_.load();
    const std::int64_t now = now_nanoseconds();
    // Another rank's clock may be ahead, in a time namespace.
    const bool has_expired = start <= now - interval.count() || start >= now + interval.count();
    return has_expired && start_.compare_exchange_strong(start, now);
  }

 private:
  std::atomic<std::int64_t> start_;
};

/// In shared memory: a pass over all ranks, which whoever comes by helps to finish. So it is made
/// once however many want it, and a rank that is stopped in the middle holds nobody up.
class SharedScan {
 public:
  /// Begins a pass, unless one is under way or has ended within `pause`.
  template <class Visit>
  void help(std::uint32_t ranks, std::chrono::nanoseconds pause, const Visit& visit) {
    if (next_.load() >= ranks) {
      if (!timer_.restart_if_expired(pause)) return;
      next_.store(0);
    }
    for (std::uint32_t rank = next_++; rank < ranks; rank = next_++) {
      if (rank == ranks - 1) timer_.restart(now_nanoseconds());
      visit(static_cast<int>(rank));
    }
  }

 private:
  SharedTimer timer_;
  std::atomic<std::uint32_t> next_;
};

}  // namespace allfold::bootstrap

#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <ctime>

namespace allfold {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// How often a blocked rank looks for deaths, disagreements, its deadline and Ctrl-C.
inline constexpr std::chrono::milliseconds inspection_period{20};

/// `limit` from now. An infinite or huge limit means a century.
inline Clock::time_point deadline_after(Seconds limit) {
  constexpr Seconds century{100.0 * 365 * 86400};
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::min(limit, century));
}

inline std::int64_t to_nanoseconds(Clock::time_point time) {
  return std::chrono::nanoseconds{time.time_since_epoch()}.count();
}

inline std::int64_t now_nanoseconds() { return to_nanoseconds(Clock::now()); }

inline double to_seconds(std::int64_t nanoseconds) {
  return static_cast<double>(nanoseconds) / 1e9;
}

/// The same clock to within a few milliseconds, cheap enough to read in every call.
inline std::int64_t coarse_nanoseconds() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace allfold

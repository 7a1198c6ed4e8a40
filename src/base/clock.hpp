#pragma once

#include <algorithm>
#include <chrono>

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

}  // namespace allfold

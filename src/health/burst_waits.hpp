// The program computes while a burst's calls wait, so those waits do not add up. What a late rank
// costs is its *lag*: the time from when this rank had a call's input ready until the wait for it
// ends. A burst counts as its greatest lag.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/burst.hpp"

namespace allfold::health {

/// Ranks that share a core wait almost this many nanoseconds for each other in every call.
inline constexpr std::int64_t shortest_logged = 25'000;

/// For one rank's collectives, in their order. Times are in nanoseconds.
class BurstWaits {
 public:
  /// Notes a wait, and returns the part of it that does not count. A lag that grows slowly counts
  /// in steps that are long enough to log.
  std::int64_t hidden(const BurstPlace& place, std::int64_t begin, std::int64_t end) {
    if (place.burst == 0) return 0;
    if (place.burst != burst_) counted_ = 0;
    burst_ = place.burst;
    const std::int64_t added = std::min(end - place.ready - counted_, end - begin);
    if (added < shortest_logged) return end - begin;
    counted_ += added;
    return end - begin - added;
  }

 private:
  std::uint64_t burst_ = 0;
  std::int64_t counted_ = 0;
};

}  // namespace allfold::health

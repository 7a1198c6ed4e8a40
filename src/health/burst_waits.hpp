// A *burst* is the collectives that a program starts one after another without waiting for any, as
// DDP does in a backward pass. A rank that is late for the first is as late for all the others, but
// it has cost that time only once. So a burst counts as its longest wait.
#pragma once

#include <algorithm>
#include <cstdint>

namespace allfold::health {

/// For one rank's collectives, in their order. Times are in nanoseconds.
class BurstWaits {
 public:
  /// Notes a wait of the call with this number, and returns the part of it that an earlier call of
  /// the burst has counted. Bursts are numbered from 1, and 0 is none. Each replay of a graph
  /// repeats both numbers, and is a burst of its own.
  std::int64_t repeated(std::uint64_t burst, std::uint64_t call, std::int64_t waited) {
    if (burst == 0) return 0;
    if (burst != burst_ || call != call_) {
      longest_ = burst == burst_ && call > call_ ? std::max(longest_, in_call_) : 0;
      burst_ = burst;
      call_ = call;
      in_call_ = 0;
    }
    const std::int64_t counted = std::min(std::max<std::int64_t>(longest_ - in_call_, 0), waited);
    in_call_ += waited;
    return counted;
  }

 private:
  std::uint64_t burst_ = 0;
  std::uint64_t call_ = 0;
  /// The longest that an earlier call of the burst has waited, and how long this one has.
  std::int64_t longest_ = 0;
  std::int64_t in_call_ = 0;
};

}  // namespace allfold::health

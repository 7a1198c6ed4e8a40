// From the ranks' waits in a collective to the rank that caused them, and from those delays to the
// stragglers. Only lengths of time are compared between ranks, so their clocks may differ.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "allfold/statistics.hpp"

namespace allfold::health {

/// How some of the ranks came to one collective. Times are in nanoseconds.
///
/// A rank's *work* is the time since the previous collective in which it waited for nobody, in any
/// communicator. The cause of a delay is the rank with the most work, which need not be the one
/// that came last, as far as others waited for it. Only differences matter, so the ranks may all
/// leave the same amount out.
struct Arrivals {
  /// For `ranks` ranks that came alike, of which `rank` is one.
  static Arrivals of(std::uint64_t collective, int rank, std::int64_t waited, std::int64_t work,
                     int ranks = 1);

  void merge(const Arrivals& others);
  /// Once it has all ranks: how long the others waited for the slowest, on average.
  [[nodiscard]] std::optional<Delay> delay(std::int64_t time) const;

  std::uint64_t collective;
  std::int32_t ranks;
  std::int32_t slowest;
  std::int64_t total_work;
  std::int64_t most_work;
  std::int64_t wait_of_slowest;
  std::int64_t longest_wait;
};

/// A sum of seconds without the longest few, such as those of a job's start or of a checkpoint.
struct TrimmedSum {
  void add(double seconds);
  void halve();

  double sum;
  double squares;
  std::array<double, 3> longest;
};

/// One rank's delays.
struct Lateness {
  std::uint64_t count;
  double seconds;
  TrimmedSum recent;
};

/// The time over which a communicator's recent delays are spread.
struct RecentSpan {
  TrimmedSum gaps;
  /// Of the latest delay, or 0.
  double time;
};

struct DelayTally {
  void add(const Delay& delay);
  /// Extends the span, with no delay.
  void pass(double time);
  /// Halves the weight of the delays so far, if they span more than a minute.
  void age();
  /// By rank, as `RankStatistics::slowdown`.
  [[nodiscard]] std::vector<double> slowdowns() const;

  std::vector<Lateness> ranks;
  RecentSpan span{};
};

}  // namespace allfold::health

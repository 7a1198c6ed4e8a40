// Times one library on one call.
//
// A batch is a few calls back to back, timed from the first rank's start to the last rank's end.
// A turn is a few milliseconds of batches. In a round, each library has one turn.
#pragma once

#include <functional>
#include <vector>

#include "bench/rotation.hpp"
#include "bench/timed_library.hpp"

namespace allfold::bench {

/// The value below which `fraction` of `values` lie.
double quantile(std::vector<double> values, double fraction);
inline double median(const std::vector<double>& values) { return quantile(values, 0.5); }

/// Every rank calls the same members in the same order, and gets the same times.
class CallTimer {
 public:
  /// Warms up, and finds how long batches and turns should be.
  CallTimer(const RankContext& context, TimedLibrary& library, Rotation& rotation);

  void take_turn();
  /// Makes calls without a pause or a check for a few turns' time. Returns how many, and the
  /// microseconds of CPU time that this thread used in them. It needs a turn before it.
  std::pair<std::size_t, double> run_steadily();

  /// Microseconds a call: in each batch, and the median of each turn.
  [[nodiscard]] const std::vector<double>& batch_times() const { return batch_times_; }
  [[nodiscard]] const std::vector<double>& turn_times() const { return turn_times_; }
  /// The median time until each rank had finished.
  [[nodiscard]] std::vector<double> rank_times() const;
  /// The median time that an eager call held its caller, on the slowest rank. There is none if
  /// the batches are long enough to fill CUDA's launch queue, or hold more than the calls.
  [[nodiscard]] std::optional<double> caller_time() const;
  [[nodiscard]] std::size_t calls_per_batch() const { return calls_; }
  /// This rank's results, warm-ups included.
  [[nodiscard]] const CheckCounts& counts() const { return counts_; }

 private:
  /// Microseconds on the host's clock, which all ranks share.
  struct BatchInterval {
    double start;
    double end;
    /// How long it took until the last call had returned.
    double issuing;
  };

  void issue_batch();
  BatchInterval run_batch();

  RankContext context_;
  TimedLibrary& library_;
  Rotation& rotation_;
  std::size_t calls_ = 1;
  std::size_t batches_ = 1;
  /// One for each set of buffers, or none.
  std::vector<std::function<void()>> graphs_;
  CheckCounts counts_;
  std::vector<double> batch_times_;
  std::vector<double> turn_times_;
  std::vector<std::vector<double>> rank_times_;
  std::vector<std::vector<double>> caller_times_;
};

}  // namespace allfold::bench

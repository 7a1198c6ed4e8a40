// Times one contender on one call.
//
// A batch is a few calls back to back, timed from the first rank's start to the last rank's end.
// A turn is a few milliseconds of batches. In a round, each contender has one turn.
#pragma once

#include <functional>
#include <vector>

#include "bench/contender.hpp"
#include "bench/rotation.hpp"

namespace allfold::bench {

/// The value below which `fraction` of `values` lie.
double quantile(std::vector<double> values, double fraction);
inline double median(const std::vector<double>& values) { return quantile(values, 0.5); }

/// Every rank calls the same members in the same order, and gets the same times.
class Timer {
 public:
  /// Warms up, and finds how long batches and turns should be.
  Timer(const Context& context, Contender& contender, Rotation& rotation);

  void take_turn();

  /// Microseconds a call: in each batch, and the median of each turn.
  [[nodiscard]] const std::vector<double>& batch_times() const { return batch_times_; }
  [[nodiscard]] const std::vector<double>& turn_times() const { return turn_times_; }
  /// The median time until each rank had finished.
  [[nodiscard]] std::vector<double> rank_times() const;
  [[nodiscard]] std::size_t calls_per_batch() const { return calls_; }
  /// This rank's results, warm-ups included.
  [[nodiscard]] const Tally& tally() const { return tally_; }

 private:
  /// Microseconds on the host's clock, which all ranks share.
  struct Interval {
    double start;
    double end;
  };

  Interval run_batch();

  Context context_;
  Contender& contender_;
  Rotation& rotation_;
  std::size_t calls_ = 1;
  std::size_t batches_ = 1;
  /// One for each set of buffers, or none.
  std::vector<std::function<void()>> graphs_;
  Tally tally_;
  std::vector<double> batch_times_;
  std::vector<double> turn_times_;
  std::vector<std::vector<double>> rank_times_;
};

}  // namespace allfold::bench

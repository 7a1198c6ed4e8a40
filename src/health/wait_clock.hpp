#pragma once

#include <algorithm>
#include <utility>

#include "util/clock.hpp"

namespace allfold::health {

/// Measures waits without the time for which the waiting process did not run. Otherwise a job that
/// was suspended as a whole would time out as it wakes.
class WaitClock {
 public:
  /// To be asked at each inspection of a wait that began at `since`.
  Seconds waited(Clock::time_point since, Clock::time_point now) {
    if (since >= resumed_) excused_ = {};
    const Clock::duration gap = now - std::max(since, std::exchange(inspected_, now));
    if (gap > longest_usual_gap) {
      excused_ += gap - inspection_period;
      resumed_ = now;
    }
    return now - since - excused_;
  }

 private:
  static constexpr std::chrono::seconds longest_usual_gap{1};

  Clock::time_point inspected_;
  Clock::time_point resumed_;
  Clock::duration excused_{};
};

}  // namespace allfold::health

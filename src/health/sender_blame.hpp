// A rank that collects from equal senders waits for whichever it asks first, which is no slower
// than the rest. So a sender is blamed only for as long as it has waited less than the median rank.
#pragma once

#include <cstdint>
#include <vector>

#include "health/board.hpp"

namespace allfold::health {

/// One receiver's. Times are in nanoseconds.
class SenderBlame {
 public:
  /// `peer` has kept this rank waiting for another `delay`. Returns how much to blame it for now,
  /// which may include what was held back earlier.
  std::int64_t add(const Board& board, int peer, std::int64_t delay, std::int64_t now);

 private:
  struct RankAccount {
    /// The rank's counts when the comparison started.
    std::uint64_t first_calls = 0;
    std::int64_t first_waited = 0;
    /// Its waits since, as of the latest sample.
    std::int64_t waited = 0;
    std::int64_t held_back = 0;
    std::int64_t blamed = 0;
  };

  void start(const Board& board, std::int64_t now);
  void sample(const Board& board);

  std::vector<RankAccount> ranks_;
  std::int64_t next_start_ = 0;
  std::int64_t next_sample_ = 0;
  /// Of the ranks that have made calls since the start, or negative if those are under three.
  std::int64_t median_wait_ = -1;
};

}  // namespace allfold::health

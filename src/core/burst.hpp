// A *burst* is the collectives that a program starts one after another without waiting for any, as
// DDP does in a backward pass.
#pragma once

#include <cstdint>

namespace allfold {

/// Where a collective stands in its burst.
struct BurstPlace {
  /// It differs from that of the burst before. 0 for a call that is in none.
  std::uint64_t burst = 0;
  /// When the program had the call's input ready, in nanoseconds.
  std::int64_t ready = 0;
};

}  // namespace allfold

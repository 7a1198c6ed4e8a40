// Sums whose result is the same in every order, yet show a breach of any other rule of
// docs/numerics.md. They test hardware that chooses the order for itself.
#pragma once

#include <cstddef>
#include <vector>

#include "allfold/types.hpp"

namespace allfold::numeric {

struct OrderFreeSum {
  static constexpr std::size_t bytes = 128;

  /// `type` is float16, bfloat16, float32 or float64, and `ranks` from 2 to 64.
  OrderFreeSum(DataType type, int ranks);

  /// One for each rank.
  std::vector<std::vector<std::byte>> inputs;
  std::vector<std::byte> result;
};

}  // namespace allfold::numeric

#include "numeric/inspection.hpp"

#include <algorithm>

namespace allfold::numeric {

NonFiniteElement find_non_finite(std::span<const ScannedRun> runs) {
  NonFiniteElement first{0};
  for (const ScannedRun& run : runs)
    first.bits = std::max(first.bits, find_non_finite(run, 0, run.count, 1).bits);
  return first;
}

}  // namespace allfold::numeric

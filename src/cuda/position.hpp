#pragma once

#include "base/position.hpp"
#include "cuda/order.hpp"

namespace allfold::cuda {

/// Once the rank's launches have finished.
Position read_position(const Rank& rank);

}  // namespace allfold::cuda

#pragma once

#include "core/position.hpp"
#include "gpu/launch/order.hpp"

namespace allfold::gpu {

/// Once the rank's launches have finished.
Position read_position(const Rank& rank);

}  // namespace allfold::gpu

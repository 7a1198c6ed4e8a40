#pragma once

#include "core/backend.hpp"
#include "gpu/launch/request.hpp"

namespace allfold::gpu {

/// Once the rank's launches have finished.
Position read_position(const GpuRank& rank);

}  // namespace allfold::gpu

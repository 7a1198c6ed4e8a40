// How far a rank's calls have come on its GPU.
#pragma once

#include "core/backend.hpp"
#include "gpu/launch/request.hpp"

namespace allfold::gpu {

/// Needs the rank's launches to have finished.
Position read_position(const GpuRank& rank);

}  // namespace allfold::gpu

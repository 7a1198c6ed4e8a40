// The kernels for a lone, short sum or average, one for each type and number of ranks.
#pragma once

#include <algorithm>

#include "gpu/device/algorithms/sprint.hpp"
#include "gpu/device/express.cuh"

namespace allfold::gpu {

/// More ranks have shorter packets, and the fewer threads may have more registers.
template <int Ranks>
inline constexpr int sprint_threads = std::min<int>(
    express_threads, protocol::Workspace::landing_bytes / Ranks / sizeof(Vector) + warp_threads);

template <DataType Type, int Ranks>
__global__ void __launch_bounds__(sprint_threads<Ranks>, blocks_per_multiprocessor)
    run_sprint(const __grid_constant__ algorithms::Task task) {
  ExpressTeam team;
  const float scale = scale_for<Ranks>(task.at.signature.op());
  const bool finished = algorithms::sprint<Ranks>(
      team, task, blockIdx.x,
      [&](const Vector(&inputs)[Ranks]) { return scaled_sum<Type>(inputs, scale); });
  algorithms::conclude(team, task, blockIdx.x, finished);
}

}  // namespace allfold::gpu

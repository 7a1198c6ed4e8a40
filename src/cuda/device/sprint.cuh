// The kernels for a lone, short sum or average, one for each type and number of ranks.
#pragma once

#include "algorithms/sprint.hpp"
#include "cuda/device/express.cuh"

namespace allfold::cuda {

template <DataType Type, int Ranks>
__global__ void __launch_bounds__(express_threads, blocks_per_multiprocessor)
    run_sprint(const __grid_constant__ algorithms::Task task) {
  ExpressTeam team;
  const float scale = scale_for<Ranks>(task.at.signature.op());
  algorithms::sprint<Ranks>(team, task, blockIdx.x, [&](const Vector(&inputs)[Ranks]) {
    return scaled_sum<Type>(inputs, scale);
  });
}

}  // namespace allfold::cuda

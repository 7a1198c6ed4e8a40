// The fixed-rank LL kernels, for a lone, short sum or average. There is one for each type and
// number of ranks.
#pragma once

#include <algorithm>

#include "gpu/device/algorithms/fixed_rank_ll.hpp"
#include "gpu/device/ll.cuh"

namespace allfold::gpu {

/// More ranks have shorter packets, and the fewer threads may have more registers.
template <int Ranks>
inline constexpr int fixed_rank_ll_threads =
    std::min<int>(ll_threads, plan::unpacked_bytes / Ranks / sizeof(Vector) + warp_threads);

template <DataType Type, int Ranks>
__global__ void __launch_bounds__(fixed_rank_ll_threads<Ranks>, blocks_per_multiprocessor)
    run_fixed_rank_ll(const __grid_constant__ algorithms::GpuTask task) {
  LlBlock block;
  const float scale = scale_for<Ranks>(task.at.signature.op());
  const bool finished = algorithms::fixed_rank_ll<Ranks>(
      block, task, blockIdx.x,
      [&](const Vector(&inputs)[Ranks]) { return scaled_sum<Type>(inputs, scale); });
  algorithms::finish_share(block, task, blockIdx.x, finished);
}

}  // namespace allfold::gpu

// The kernel for a lone collective whose buffers are lent.
#pragma once

#include "gpu/device/algorithms/conclude.hpp"
#include "gpu/device/algorithms/lent.hpp"
#include "gpu/device/algorithms/run.hpp"
#include "gpu/device/block_team.cuh"

namespace allfold::gpu {

/// Brings the task into shared memory, where it costs no registers.
__device__ __forceinline__ bool run_declined(const algorithms::Task& task) {
  constexpr unsigned count = sizeof task / sizeof(std::uint64_t);
  __shared__ std::uint64_t words[count];
  if (threadIdx.x < count)
    words[threadIdx.x] = reinterpret_cast<const std::uint64_t*>(&task)[threadIdx.x];
  __syncthreads();
  BlockTeam team;
  return algorithms::run_channel(team, *reinterpret_cast<const algorithms::Task*>(words),
                                 blockIdx.x);
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_lent(const __grid_constant__ algorithms::LentTask lent) {
  BlockTeam team;
  BlockTeam::await_earlier_kernels();
  using algorithms::LentOutcome;
  const LentOutcome outcome = algorithms::Lent(team, lent, blockIdx.x).run();
  if (outcome == LentOutcome::finished) [[likely]]
    return;
  algorithms::conclude(team, lent.task, blockIdx.x,
                       outcome == LentOutcome::declined && run_declined(lent.task));
}

}  // namespace allfold::gpu

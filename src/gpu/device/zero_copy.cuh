// The zero-copy kernel, for a lone collective on registered buffers.
#pragma once

#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/run.hpp"
#include "gpu/device/algorithms/zero_copy.hpp"
#include "gpu/device/cuda_block.cuh"

namespace allfold::gpu {

/// Brings the task into shared memory, where it costs no registers.
__device__ __forceinline__ bool run_declined(const algorithms::GpuTask& task) {
  constexpr unsigned count = sizeof task / sizeof(std::uint64_t);
  __shared__ std::uint64_t words[count];
  if (threadIdx.x < count)
    words[threadIdx.x] = reinterpret_cast<const std::uint64_t*>(&task)[threadIdx.x];
  __syncthreads();
  CudaBlock block;
  return algorithms::run_channel(block, *reinterpret_cast<const algorithms::GpuTask*>(words),
                                 blockIdx.x);
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_zero_copy(const __grid_constant__ algorithms::ZeroCopyTask zero_copy) {
  CudaBlock block;
  CudaBlock::await_earlier_kernels();
  using algorithms::ZeroCopyOutcome;
  const ZeroCopyOutcome outcome =
      algorithms::ZeroCopyCollective(block, zero_copy, blockIdx.x).run();
  if (outcome == ZeroCopyOutcome::finished) [[likely]]
    return;
  algorithms::finish_share(block, zero_copy.task, blockIdx.x,
                           outcome == ZeroCopyOutcome::declined && run_declined(zero_copy.task));
}

}  // namespace allfold::gpu

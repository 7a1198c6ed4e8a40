// The generic kernel, which runs any list of tasks with every algorithm and protocol.
#pragma once

#include "gpu/device/algorithms/run.hpp"
#include "gpu/device/cuda_block.cuh"
#include "gpu/device/payload.cuh"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

constexpr unsigned assignment_words = sizeof(Assignment) / sizeof(std::uint64_t);

__device__ __forceinline__ bool is_assigned(const Payload& payload, std::size_t at) {
  const unsigned first =
      read_payload<std::uint16_t>(payload, at + offsetof(Assignment, first_block));
  return blockIdx.x - first <
         read_payload<std::uint16_t>(payload, at + offsetof(Assignment, blocks));
}

/// Brings an assignment into shared memory, where it costs no registers.
__device__ __forceinline__ const Assignment& fetch(const Payload& payload, std::size_t at) {
  __shared__ std::uint64_t words[assignment_words];
  auto& assignment = *reinterpret_cast<Assignment*>(words);
  __syncthreads();
  if (threadIdx.x < assignment_words) {
    words[threadIdx.x] = read_payload<std::uint64_t>(payload, at + threadIdx.x * sizeof words[0]);
  }
  __syncthreads();
  if (assignment.uneven_at != 0) {
    const std::byte* start = payload.uploaded != nullptr ? payload.uploaded : payload.bytes;
    if (threadIdx.x == 0) {
      assignment.task.route.uneven =
          reinterpret_cast<const ByteRange*>(start + assignment.uneven_at);
    }
    __syncthreads();
  }
  return assignment;
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_generic(const __grid_constant__ Payload payload, int count) {
  CudaBlock block;
  CudaBlock::await_earlier_kernels();
  for (int i = 0; i < count; ++i) {
    if (!is_assigned(payload, i * sizeof(Assignment))) continue;
    const Assignment& own = fetch(payload, i * sizeof(Assignment));
    algorithms::run_task(block, own.task, blockIdx.x - own.first_block, own.blocks);
  }
}

}  // namespace allfold::gpu

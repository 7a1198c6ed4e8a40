// The entry points of the kernels for a lone call with parts, and for an accumulator.

#include "gpu/device/algorithms/parts.hpp"
#include "gpu/device/cuda_block.cuh"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_parts(const __grid_constant__ algorithms::LoneParts argument) {
  // In shared memory it costs no registers.
  constexpr unsigned count = sizeof argument / sizeof(std::uint64_t);
  static_assert(count <= block_threads);
  __shared__ std::uint64_t words[count];
  if (threadIdx.x < count)
    words[threadIdx.x] = reinterpret_cast<const std::uint64_t*>(&argument)[threadIdx.x];
  const auto& lone = *reinterpret_cast<const algorithms::LoneParts*>(words);
  CudaBlock block;
  CudaBlock::sync();
  CudaBlock::await_earlier_kernels();
  algorithms::run_parts_task(block, lone.task, lone.program, blockIdx.x, gridDim.x);
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_push(const __grid_constant__ StackPush push, std::size_t share) {
  const ByteRange own = ByteRange{0, push.count}.clip({blockIdx.x * share, share});
  CudaBlock::fold_tree([&push, own] { return algorithms::fold_of(push, own); });
}

const void* parts_kernel() { return reinterpret_cast<const void*>(run_parts); }
const void* push_kernel() { return reinterpret_cast<const void*>(run_push); }

}  // namespace allfold::gpu

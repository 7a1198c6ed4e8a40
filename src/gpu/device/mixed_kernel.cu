// The kernel for a list of calls of which some have parts on one host. It does all that the
// multi-host kernel does too, and so has a few more values than registers.

#include "gpu/device/algorithms/parts.hpp"
#include "gpu/device/algorithms/run.hpp"
#include "gpu/device/algorithms/scheduled.hpp"
#include "gpu/device/cuda_block.cuh"
#include "gpu/device/payload.cuh"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_mixed(const __grid_constant__ MultihostPayload payload, int count) {
  CudaBlock block;
  CudaBlock::await_earlier_kernels();
  for (int i = 0; i < count; ++i) {
    if (!is_assigned(payload, i * sizeof(Assignment))) continue;
    const Assignment& own = fetch(payload, i * sizeof(Assignment));
    const int index = blockIdx.x - own.first_block;
    if (own.task.has_parts != 0) {
      algorithms::run_parts_task(block, own.task, payload.start() + own.task.program_at, index,
                                 own.blocks);
    } else if (own.task.program_at != 0) {
      algorithms::run_scheduled(block, own.task, payload.start(), index, own.blocks);
    } else {
      algorithms::run_task(block, own.task, index, own.blocks);
    }
  }
}

const void* mixed_kernel() { return reinterpret_cast<const void*>(run_mixed); }

}  // namespace allfold::gpu

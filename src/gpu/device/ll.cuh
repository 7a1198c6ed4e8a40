// The LL kernel, for a lone, short collective.
#pragma once

#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/ll.hpp"
#include "gpu/device/cuda_block.cuh"

namespace allfold::gpu {

/// It has only as many threads as the message needs.
struct LlBlock : CudaBlock {
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int threads() { return static_cast<int>(blockDim.x); }
};

template <bool Ll128>
__global__ void __launch_bounds__(ll_threads, blocks_per_multiprocessor)
    run_ll(const __grid_constant__ algorithms::GpuTask task) {
  LlBlock block;
  LlBlock::await_earlier_kernels();
  const bool finished =
      algorithms::LlCollective<LlBlock, Ll128>(block, task, blockIdx.x)
          .run([&](const Vector(&inputs)[register_ranks]) {
            return with_common_type(task.at.signature.type(), [&]<DataType Type>(TypeTag<Type>) {
              const int ranks = task.at.ranks();
              return task.at.signature.op() == Op::sum
                         ? reduce_vector<numeric::ElementReducer<Type, Op::sum>,
                                         has_packed_conversions<Type>>(nullptr, ranks, inputs)
                         : reduce_vector<numeric::ElementReducer<Type, Op::avg>, false>(
                               nullptr, ranks, inputs);
            });
          });
  algorithms::finish_share(block, task, blockIdx.x, finished);
}

}  // namespace allfold::gpu

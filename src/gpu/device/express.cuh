// The kernel for a lone, short collective.
#pragma once

#include "gpu/device/algorithms/conclude.hpp"
#include "gpu/device/algorithms/express.hpp"
#include "gpu/device/block_team.cuh"

namespace allfold::gpu {

/// It has only as many lanes as the message needs.
struct ExpressTeam : BlockTeam {
  __device__ static int lane() { return static_cast<int>(threadIdx.x); }
  __device__ static int lanes() { return static_cast<int>(blockDim.x); }
};

template <bool Wide>
__global__ void __launch_bounds__(express_threads, blocks_per_multiprocessor)
    run_express(const __grid_constant__ algorithms::Task task) {
  ExpressTeam team;
  ExpressTeam::await_earlier_kernels();
  const bool finished =
      algorithms::Express<ExpressTeam, Wide>(team, task, blockIdx.x)
          .run([&](const Vector(&inputs)[register_ranks]) {
            return with_common_type(task.at.signature.type(), [&]<DataType Type>(TypeTag<Type>) {
              const int ranks = task.at.ranks();
              return task.at.signature.op() == Op::sum
                         ? reduce_vector<numeric::Reducer<Type, Op::sum>,
                                         has_packed_conversions<Type>>(nullptr, ranks, inputs)
                         : reduce_vector<numeric::Reducer<Type, Op::avg>, false>(nullptr, ranks,
                                                                                 inputs);
            });
          });
  algorithms::conclude(team, task, blockIdx.x, finished);
}

}  // namespace allfold::gpu

// The entry points of the kernels that normalize rows.

#include <cstddef>

#include "gpu/device/algorithms/local_norm.hpp"
#include "gpu/device/algorithms/rms_norm.hpp"
#include "gpu/device/algorithms/split_rms_norm.hpp"
#include "gpu/device/cuda_block.cuh"
#include "gpu/device/normalize.cuh"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

using algorithms::NormTask;
using algorithms::ZeroCopyState;

template <Protocol Way, int Most>
inline constexpr int split_threads = Way == Protocol::ll
                                         ? fixed_rank_ll_threads<Most>
                                         : plan::longest_split_chunk / sizeof(Vector);

template <Protocol Way, int Steps, DataType Type, int Most>
__global__ void __launch_bounds__(split_threads<Way, Most>, blocks_per_multiprocessor)
    run_split_rms_norm(const __grid_constant__ NormTask fused) {
  LlBlock block;
  const NormMath<Type> math;
  algorithms::SplitRowCall<Most, Steps, LlBlock, NormMath<Type>>(block, fused, math, blockIdx.y,
                                                                 blockIdx.x)
      .template run<Way>();
}

/// For rows in registers. It finds its type's code before it waits for the kernel ahead of it.
template <bool TwoShot>
__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_direct_rms_norm(const __grid_constant__ NormTask fused) {
  const FusedNorm& norm = fused.norm;
  const auto attempt = [&](auto& call) ALLFOLD_INLINE {
    return with_wide_type(norm.type, [&]<DataType Type>(TypeTag<Type>) ALLFOLD_INLINE {
      return protocol::with_most_ranks(fused.task.at.ranks(), [&](auto most) ALLFOLD_INLINE {
        const auto normalize = [&](const auto& rows) ALLFOLD_INLINE {
          normalize_in_registers<Type, decltype(most)::value,
                                 TwoShot ? Turns::overlapped : Turns::one>(norm, fused.layout,
                                                                           rows);
        };
        const ZeroCopyState state = TwoShot
                                        ? call.two_shot(normalize)
                                        : call.one_shot(norm.row_length * size_of(Type), normalize);
        if (state == ZeroCopyState::finished) CudaBlock::exit();
        return state;
      });
    });
  };
  CudaBlock block;
  algorithms::FusedNormCall(block, fused, blockIdx.x)
      .run(attempt, [&](const auto& rows) ALLFOLD_INLINE {
        run_any_norm_job(norm.type, fused.layout, list_norm_job(norm, rows));
      });
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_rms_norm(const __grid_constant__ NormTask fused) {
  const FusedNorm& norm = fused.norm;
  // Rows in registers take the other kernel if they come with offers.
  const auto attempt = [&](auto& call) ALLFOLD_INLINE {
    if (!fused.makes_offer) return ZeroCopyState::declined;
    return call.two_shot_any([&](const auto& rows) ALLFOLD_INLINE {
      run_any_norm_job(norm.type, fused.layout, list_norm_job(norm, rows));
    });
  };
  CudaBlock block;
  algorithms::FusedNormCall(block, fused, blockIdx.x)
      .run(attempt, [&](const auto& rows) ALLFOLD_INLINE {
        run_norm_job(norm.type, rows.inputs, fused.layout, list_norm_job(norm, rows));
      });
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_local_norm(const __grid_constant__ Payload payload,
                   const __grid_constant__ algorithms::LocalNorm local) {
  CudaBlock block;
  if (payload.uploaded != nullptr) CudaBlock::await_earlier_kernels();
  const auto rows = rows_of(local, payload.start(), blockIdx.x);
  const bool is_aligned = list_norm_job(local.norm, rows);
  CudaBlock::await_earlier_kernels();
  CudaBlock::let_next_kernel_start();
  run_norm_job(local.norm.type, local.inputs, local.layout, is_aligned);
  end_local_share(block, local, payload.start(), blockIdx.x, gridDim.x);
}

const void* split_rms_norm_kernel(Protocol way, int steps, DataType type, int ranks) {
  return with_wide_type(type, [&]<DataType Type>(TypeTag<Type>) {
    return protocol::with_most_ranks(ranks, [&](auto most_ranks) {
      constexpr int most = decltype(most_ranks)::value;
      constexpr int most_steps = plan::most_split_steps(most);
      using enum Protocol;
      const auto of_steps = [&](auto* one, auto* several) { return steps == 1 ? one : several; };
      return reinterpret_cast<const void*>(
          way == ll       ? run_split_rms_norm<ll, 1, Type, most>
          : way == simple ? of_steps(run_split_rms_norm<simple, 1, Type, most>,
                                     run_split_rms_norm<simple, most_steps, Type, most>)
                          : of_steps(run_split_rms_norm<direct, 1, Type, most>,
                                     run_split_rms_norm<direct, most_steps, Type, most>));
    });
  });
}
const void* direct_rms_norm_kernel(Algorithm algorithm) {
  return reinterpret_cast<const void*>(
      algorithm == Algorithm::two_shot ? run_direct_rms_norm<true> : run_direct_rms_norm<false>);
}
const void* rms_norm_kernel() { return reinterpret_cast<const void*>(run_rms_norm); }
const void* local_norm_kernel() { return reinterpret_cast<const void*>(run_local_norm); }

}  // namespace allfold::gpu

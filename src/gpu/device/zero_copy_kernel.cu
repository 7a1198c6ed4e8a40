// The zero-copy kernel, for a lone collective on registered buffers.

#include <cstdint>

#include "gpu/device/algorithms/run.hpp"
#include "gpu/device/algorithms/zero_copy.hpp"
#include "gpu/device/cuda_block.cuh"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

#if __CUDA_ARCH__ >= 1000
/// Blackwell's code for the general reduction would leave this kernel too few registers.
struct ZeroCopyBlock : CudaBlock {
  template <class... Arguments>
  __device__ __forceinline__ static void reduce(const Arguments&... arguments) {
    CudaBlock::reduce<register_ranks / 2>(arguments...);
  }
};
#else
using ZeroCopyBlock = CudaBlock;
#endif

/// Brings the task into shared memory, where it costs no registers.
__device__ __forceinline__ bool run_declined(const algorithms::GpuTask& task) {
  constexpr unsigned count = sizeof task / sizeof(std::uint64_t);
  __shared__ std::uint64_t words[count];
  if (threadIdx.x < count)
    words[threadIdx.x] = reinterpret_cast<const std::uint64_t*>(&task)[threadIdx.x];
  __syncthreads();
  ZeroCopyBlock block;
  return algorithms::run_channel(block, *reinterpret_cast<const algorithms::GpuTask*>(words),
                                 blockIdx.x);
}

/// It finds its loop before it waits for the kernel ahead of it, where the jump costs no time.
__device__ __forceinline__ algorithms::ZeroCopyState run_loop(
    algorithms::ZeroCopyCollective<ZeroCopyBlock>& call,
    const algorithms::ZeroCopyTask& zero_copy) {
  using algorithms::ZeroCopyLoop;
  const protocol::Endpoint& at = zero_copy.task.at;
  const auto end = [](algorithms::ZeroCopyState state) ALLFOLD_INLINE {
    if (state == algorithms::ZeroCopyState::finished) CudaBlock::exit();
    return state;
  };
  return protocol::with_most_ranks(at.ranks(), [&](auto most_ranks) ALLFOLD_INLINE {
    constexpr int most = decltype(most_ranks)::value;
    if (zero_copy.loop == ZeroCopyLoop::gather) return end(call.template gather<most>());
    return with_wide_type(at.signature.type(), [&]<DataType Type>(TypeTag<Type>) ALLFOLD_INLINE {
      const float scale = scale_for<most>(at.signature.op());
      const auto reduce = [&](const Vector(&inputs)[most])
                              ALLFOLD_INLINE { return scaled_sum<Type>(inputs, scale); };
      if constexpr (most == 2) {
        if (zero_copy.loop == ZeroCopyLoop::sum_whole) return end(call.sum_whole(reduce));
      }
      return end(call.template sum<most>(protocol::negative_zeros(Type), reduce));
    });
  });
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_zero_copy(const __grid_constant__ algorithms::ZeroCopyTask zero_copy) {
  ZeroCopyBlock block;
  const bool finished =
      algorithms::ZeroCopyCollective(block, zero_copy, blockIdx.x)
          .run([&](auto& call) ALLFOLD_INLINE { return run_loop(call, zero_copy); },
               [&]() ALLFOLD_INLINE { return run_declined(zero_copy.task); });
  algorithms::finish_share(block, zero_copy.task, blockIdx.x, finished);
}

const void* zero_copy_kernel() { return reinterpret_cast<const void*>(run_zero_copy); }

}  // namespace allfold::gpu

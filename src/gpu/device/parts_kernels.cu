// The entry points of the kernels for a lone call with parts, and for an accumulator.

#include "gpu/device/algorithms/fixed_rank_ll.hpp"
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

template <DataType Type, int Most>
__global__ void __launch_bounds__(fixed_rank_ll_threads<Most>, blocks_per_multiprocessor)
    run_fixed_rank_parts(const __grid_constant__ algorithms::ShortParts fixed) {
  LlBlock block;
  const algorithms::GpuTask& task = fixed.task;
  const auto add = [](Quad left, const Quad& right) { return add_quads(left, right); };
  const auto prefetch = [&](std::uint32_t offset) {
#pragma unroll 1
    for (int i = 0; i < fixed.buffers; ++i)
      LlBlock::prefetch(task.input + i * fixed.stride + offset / sizeof(float) * size_of(Type));
  };
  const auto load = [&](std::uint32_t offset) {
    Vector loaded[register_ranks];
#pragma unroll
    for (int i = 0; i < register_ranks; ++i) {
      loaded[i] = i < fixed.buffers ? load_quad<Type>(task.input + i * fixed.stride, false,
                                                      offset / sizeof(Vector))
                                    : protocol::negative_zeros(Type);
    }
    return numeric::bits_as<Vector>(numeric::fold_fixed<register_ranks>(
        [&](int i) { return widen_quad<Type>(loaded[i]); }, add));
  };
  const auto store = [&](std::uint32_t offset, const Vector(&partials)[Most]) {
    const auto leaf = [&](int rank) { return numeric::bits_as<Quad>(partials[rank]); };
    store_sum(fixed.rule, false, task.output, nullptr, offset / sizeof(Vector),
              numeric::fold_fixed<Most>(leaf, add));
  };
  const bool finished = algorithms::exchange_vectors<Most>(
      block, task, blockIdx.x, DataType::float32, prefetch, load, store);
  algorithms::finish_share(block, task, blockIdx.x, finished);
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_push(const __grid_constant__ StackPush push, std::size_t share) {
  const ByteRange own = ByteRange{0, push.count}.clip({blockIdx.x * share, share});
  CudaBlock::fold_tree([&push, own] { return algorithms::fold_of(push, own); });
}

const void* parts_kernel() { return reinterpret_cast<const void*>(run_parts); }
const void* fixed_rank_parts_kernel(DataType buffer_type, int ranks) {
  return with_wide_type(buffer_type, [&]<DataType Type>(TypeTag<Type>) {
    return reinterpret_cast<const void*>(ranks <= 2   ? run_fixed_rank_parts<Type, 2>
                                         : ranks <= 4 ? run_fixed_rank_parts<Type, 4>
                                                      : run_fixed_rank_parts<Type, 8>);
  });
}
const void* push_kernel() { return reinterpret_cast<const void*>(run_push); }

}  // namespace allfold::gpu

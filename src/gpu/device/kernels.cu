// The entry points of the kernels that stage their data, and of those that wait for nobody.

#include <algorithm>
#include <cstddef>

#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/fixed_rank_ll.hpp"
#include "gpu/device/algorithms/ll.hpp"
#include "gpu/device/algorithms/run.hpp"
#include "gpu/device/algorithms/scheduled.hpp"
#include "gpu/device/cuda_block.cuh"
#include "gpu/device/payload.cuh"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

// The generic kernel, which runs any list of tasks with every algorithm and protocol.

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

// The multi-host kernel, which also runs the programs of calls across hosts.

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_multihost(const __grid_constant__ MultihostPayload payload, int count) {
  CudaBlock block;
  // A payload that travels in the launch is read while the kernel ahead of this one ends.
  if (payload.uploaded != nullptr) CudaBlock::await_earlier_kernels();
  for (int i = 0; i < count; ++i) {
    if (!is_assigned(payload, i * sizeof(Assignment))) continue;
    const Assignment& own = fetch(payload, i * sizeof(Assignment));
    const int index = blockIdx.x - own.first_block;
    if (own.task.program_at != 0) [[likely]] {
      algorithms::run_scheduled(block, own.task, payload.start(), index, own.blocks);
    } else {
      CudaBlock::await_earlier_kernels();
      algorithms::run_task(block, own.task, index, own.blocks);
    }
  }
}

// The LL kernel, for a lone, short collective.

template <bool Ll128>
__global__ void __launch_bounds__(ll_threads, blocks_per_multiprocessor)
    run_ll(const __grid_constant__ algorithms::GpuTask task) {
  LlBlock block;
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

// The fixed-rank LL kernels, for a lone, short sum or average. There is one for each type, for
// up to 2, 4 and 8 ranks, and for buffers that are whole vectors or not.

template <bool IsWhole, DataType Type, int Most>
__global__ void __launch_bounds__(fixed_rank_ll_threads<Most>, blocks_per_multiprocessor)
    run_fixed_rank_ll(const __grid_constant__ algorithms::GpuTask task) {
  LlBlock block;
  const float scale = scale_for<Most>(task.at.signature.op());
  const bool finished = algorithms::fixed_rank_ll<Most, IsWhole>(
      block, task, blockIdx.x,
      [&](const Vector(&inputs)[Most]) { return scaled_sum<Type>(inputs, scale); });
  algorithms::finish_share(block, task, blockIdx.x, finished);
}

// The single-launch kernels, which have every rank's buffers at hand and wait for nobody.

using algorithms::Scalar;

__device__ __forceinline__ void begin_single_launch(protocol::LaunchCount replay) {
  CudaBlock::await_earlier_kernels();
  CudaBlock::let_next_kernel_start();
  CudaBlock block;
  if ((blockIdx.x | blockIdx.y | threadIdx.x) == 0) protocol::count_replay(block, replay);
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_reductions(const __grid_constant__ Payload payload, Reductions shape, std::size_t share,
                   protocol::LaunchCount replay) {
  begin_single_launch(replay);
  constexpr std::size_t word = sizeof(std::uint64_t);
  const std::size_t length_at =
      shape.ranks * sizeof(Scalar) + blockIdx.y * (1 + shape.ranks + shape.outputs) * word;
  const ByteRange part =
      ByteRange{0, read_payload<std::size_t>(payload, length_at)}.clip({blockIdx.x * share, share});
  const auto buffer = [&](int i) {
    return read_payload<std::byte*>(payload, length_at + (1 + i) * word) + part.offset;
  };
  const auto operand = [&](int rank) {
    const auto scalar = read_payload<Scalar>(payload, rank * sizeof(Scalar));
    return protocol::RankOperand{buffer(rank), algorithms::read_scalar(shape.type, scalar)};
  };
  const auto output = [&](int i) { return buffer(shape.ranks + i); };
  CudaBlock::reduce(shape.type, shape.op, shape.ranks, operand, shape.outputs, output, part.bytes);
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_moves(const __grid_constant__ Payload payload, int count, std::size_t share,
              protocol::LaunchCount replay) {
  begin_single_launch(replay);
  const auto move = read_payload<ByteMove>(payload, blockIdx.x % count * sizeof(ByteMove));
  const ByteRange part = ByteRange{0, move.bytes}.clip({blockIdx.x / count * share, share});
  const ByteMove own{move.to + part.offset, move.from + part.offset, part.bytes};
  CudaBlock::copy(1, part.bytes, [&](int) { return own; });
}

// Helpers for the NVLS self-test, and for payloads that do not fit in a launch.

__global__ void __launch_bounds__(block_threads) run_nvls_test(protocol::NvlsSum job) {
  CudaBlock::nvls_sum(job);
}

__global__ void __launch_bounds__(block_threads) run_upload(const __grid_constant__ Upload upload) {
  CudaBlock::await_earlier_kernels();
  static_assert(Upload::capacity % sizeof(Vector) == 0);
  for (unsigned i = threadIdx.x; i < Upload::capacity / sizeof(Vector); i += block_threads) {
    reinterpret_cast<Vector*>(upload.to)[i] = reinterpret_cast<const Vector*>(upload.bytes)[i];
  }
}

// What the host launches.

const void* generic_kernel() { return reinterpret_cast<const void*>(run_generic); }
const void* multihost_kernel() { return reinterpret_cast<const void*>(run_multihost); }
const void* ll_kernel(bool ll128) {
  return reinterpret_cast<const void*>(ll128 ? run_ll<true> : run_ll<false>);
}
const void* fixed_rank_ll_kernel(DataType type, int ranks, bool is_whole) {
  return with_common_type(type, [&]<DataType Type>(TypeTag<Type>) {
    return protocol::with_most_ranks(ranks, [&]<int Most>(std::integral_constant<int, Most>) {
      return reinterpret_cast<const void*>(is_whole ? run_fixed_rank_ll<true, Type, Most>
                                                    : run_fixed_rank_ll<false, Type, Most>);
    });
  });
}
const void* reductions_kernel() { return reinterpret_cast<const void*>(run_reductions); }
const void* moves_kernel() { return reinterpret_cast<const void*>(run_moves); }
const void* nvls_test_kernel() { return reinterpret_cast<const void*>(run_nvls_test); }
const void* upload_kernel() { return reinterpret_cast<const void*>(run_upload); }

}  // namespace allfold::gpu

// The single-launch kernels, which have every rank's buffers at hand and wait for nobody.
#pragma once

#include "gpu/device/cuda_block.cuh"
#include "gpu/device/payload.cuh"
#include "gpu/launch/kernels.hpp"

namespace allfold::gpu {

using algorithms::Scalar;

__device__ __forceinline__ void begin_single_launch(std::uint64_t* counter) {
  CudaBlock::await_earlier_kernels();
  CudaBlock::let_next_kernel_start();
  if (counter != nullptr && (blockIdx.x | blockIdx.y | threadIdx.x) == 0)
    CudaBlock::add(*counter, 1);
}

__global__ void __launch_bounds__(block_threads, blocks_per_multiprocessor)
    run_reductions(const __grid_constant__ Payload payload, Reductions shape, std::size_t share,
                   std::uint64_t* counter) {
  begin_single_launch(counter);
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
              std::uint64_t* counter) {
  begin_single_launch(counter);
  const auto move = read_payload<ByteMove>(payload, blockIdx.x % count * sizeof(ByteMove));
  const ByteRange part = ByteRange{0, move.bytes}.clip({blockIdx.x / count * share, share});
  const ByteMove own{move.to + part.offset, move.from + part.offset, part.bytes};
  CudaBlock::copy(1, part.bytes, [&](int) { return own; });
}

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

}  // namespace allfold::gpu

// A block's reduction from memory to memory. Loads and stores are untyped, and the choice of type
// and operator sits between them, so one kernel serves every reduction.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/arithmetic.cuh"
#include "gpu/device/copy.cuh"
#include "plan/gpu_topology.hpp"

namespace allfold::gpu {

/// A reduction, in shared memory. An output may be null, or exactly one of the inputs.
struct ReduceJob {
  protocol::RankOperand operands[protocol::max_ranks];
  std::byte* outputs[protocol::max_ranks];
};

/// Reduces the bytes from `start` on, at any alignment.
__device__ __forceinline__ void reduce_vectors(const ReduceJob& job, int pair, int ranks,
                                               int outputs, unsigned start, unsigned bytes,
                                               bool aligned) {
#pragma unroll 1
  for (unsigned at = start + threadIdx.x * sizeof(Vector); at < bytes; at += block_vector_bytes) {
    Vector inputs[register_ranks];
    // With no branch between them, all the loads are in flight together.
    if (aligned && bytes - at >= sizeof(Vector)) {
#pragma unroll
      for (int rank = 0; rank < register_ranks; ++rank) {
        if (rank < ranks) inputs[rank] = vector_at(job.operands[rank].data + at);
      }
    } else {
#pragma unroll
      for (int rank = 0; rank < register_ranks; ++rank) {
        if (rank < ranks) inputs[rank] = load_vector(job.operands[rank].data + at, bytes - at);
      }
    }
    Vector result;
    with_reducer(
        pair, [&]<class R>(R) { result = reduce_vector<R, false>(job.operands, ranks, inputs); });
#pragma unroll 1
    for (int i = 0; i < outputs; ++i) {
      if (job.outputs[i] != nullptr) store_vector(job.outputs[i] + at, bytes - at, result);
    }
  }
}

/// A common reduction of whole, aligned vectors on a power of two of ranks, with no branch to slow
/// it. A thread holds `Held` vectors at once.
template <DataType Type, int Ranks, int Held>
__device__ __forceinline__ void sum_vectors(const ReduceJob& job, Op op, int outputs,
                                            unsigned bytes) {
  constexpr unsigned depth = Held / Ranks;
  const float scale = scale_for<Ranks>(op);
#pragma unroll 1
  for (unsigned first = threadIdx.x * sizeof(Vector); first < bytes;
       first += depth * block_vector_bytes) {
    Vector inputs[depth][Ranks];
    Vector results[depth];
#pragma unroll
    for (unsigned i = 0; i < depth * Ranks; ++i) {
      const unsigned at = first + i / Ranks * block_vector_bytes;
      inputs[i / Ranks][i % Ranks] =
          at < bytes ? vector_at(job.operands[i % Ranks].data + at) : Vector{};
    }
#pragma unroll
    for (unsigned i = 0; i < depth; ++i) results[i] = scaled_sum<Type>(inputs[i], scale);
#pragma unroll 1
    for (int output = 0; output < outputs; ++output) {
      std::byte* const to = job.outputs[output];
#pragma unroll
      for (unsigned i = 0; i < depth; ++i) {
        const unsigned at = first + i * block_vector_bytes;
        if (to != nullptr && at < bytes) vector_at(to + at) = results[i];
      }
    }
  }
}

/// For any number of ranks.
template <class R>
__device__ __forceinline__ void reduce_elements(const ReduceJob& job, int ranks, int outputs,
                                                unsigned bytes) {
  using Storage = typename R::Storage;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < bytes / sizeof(Storage); i += block_threads) {
    const auto leaf = [&](int rank) {
      const protocol::RankOperand& operand = job.operands[rank];
      return R::leaf(reinterpret_cast<const Storage*>(operand.data)[i], operand.scalar);
    };
    const Storage result = R::finish(numeric::fold(ranks, leaf, R{}), ranks);
#pragma unroll 1
    for (int output = 0; output < outputs; ++output) {
      if (job.outputs[output] != nullptr)
        reinterpret_cast<Storage*>(job.outputs[output])[i] = result;
    }
  }
}

__device__ __forceinline__ void reduce_any(const ReduceJob& job, DataType type, Op op, int ranks,
                                           int outputs, unsigned start, unsigned bytes,
                                           bool aligned) {
  const int pair = pair_of(numeric::canonical(type, op));
  if (ranks <= register_ranks)
    return reduce_vectors(job, pair, ranks, outputs, start, bytes, aligned);
  with_reducer(pair, [&]<class R>(R) { reduce_elements<R>(job, ranks, outputs, bytes); });
}

/// The block reduces `bytes` of each of `ranks` operands into each of `outputs`. `aligned` says
/// whether all of them start on a vector. `Held` is 4 or 8.
template <int Held = register_ranks>
__device__ __noinline__ void run_reduce_job(const ReduceJob& job, DataType type, Op op, int ranks,
                                            int outputs, unsigned bytes, bool aligned) {
  unsigned done = 0;
  if (aligned && plan::is_common_reduction(type, op) && plan::is_common_rank_count(ranks) &&
      (Held == 8 || ranks != 8)) {
    done = bytes / sizeof(Vector) * sizeof(Vector);
    with_common_type(type, [&]<DataType Type>(TypeTag<Type>) {
      if (ranks == 2) sum_vectors<Type, 2, Held>(job, op, outputs, done);
      if (ranks == 4) sum_vectors<Type, 4, Held>(job, op, outputs, done);
      if constexpr (Held == 8) {
        if (ranks == 8) sum_vectors<Type, 8, Held>(job, op, outputs, done);
      }
    });
  }
  if (done != bytes) reduce_any(job, type, op, ranks, outputs, done, bytes, aligned);
}

}  // namespace allfold::gpu

// The only device code that depends on the type and the operator. Loads and stores are untyped, and
// the switch sits between them, so one kernel serves every reduction.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/device/codec.cuh"
#include "cuda/device/copy.cuh"
#include "numeric/dispatch.hpp"

namespace allfold::cuda {

/// A reduction, in shared memory. An output may be null, or exactly one of the inputs.
struct ReduceJob {
  protocol::Operand operands[protocol::max_ranks];
  std::byte* outputs[protocol::max_ranks];
};

/// Up to this many ranks' vectors are held in registers.
inline constexpr int vector_ranks = 8;

inline constexpr int op_count = all_ops.size();
inline constexpr int pair_count = all_data_types.size() * op_count;

/// Calls `visit(Reducer<...>{})` for a canonical pair, found by bisection.
template <int First = 0, int Count = pair_count, class Visit>
__device__ __forceinline__ void with_reducer(int pair, const Visit& visit) {
  if constexpr (Count > 1) {
    if (pair < First + Count / 2) {
      with_reducer<First, Count / 2>(pair, visit);
    } else {
      with_reducer<First + Count / 2, Count - Count / 2>(pair, visit);
    }
  } else {
    constexpr auto type = static_cast<DataType>(First / op_count);
    constexpr auto op = static_cast<Op>(First % op_count);
    if constexpr (supports(type, op) &&
                  numeric::canonical(type, op) == numeric::TypeAndOp{type, op}) {
      visit(numeric::Reducer<type, op>{});
    } else {
      __builtin_unreachable();
    }
  }
}

/// `input(rank)` is one word of that rank's elements.
template <class R, class Input>
__device__ __forceinline__ auto reduce_word(const ReduceJob& job, int ranks, const Input& input) {
  using Values = Pack<R::type>;
  const auto leaf = [&](int rank) {
    Values pack = Codec<R::type>::widen(input(rank));
    if constexpr (R::needs_scalars) {
      const auto scalar =
          numeric::decode_scalar<typename R::Accumulator>(job.operands[rank].scalar);
#pragma unroll
      for (auto& value : pack.values) value = numeric::multiply(value, scalar);
    }
    return pack;
  };
  const auto combine = [](Values left, const Values& right) {
#pragma unroll
    for (int i = 0; i < Values::size; ++i) {
      left.values[i] = R::combine(left.values[i], right.values[i]);
    }
    return left;
  };
  Values root = numeric::fold_up_to<vector_ranks>(ranks, leaf, combine);
  if constexpr (R::op == Op::avg) {
#pragma unroll
    for (auto& value : root.values) value = numeric::divide(value, ranks);
  }
  return Codec<R::type>::narrow(root);
}

/// Chooses without indexing, which would put the vector in memory.
template <class Word>
__device__ __forceinline__ Word word_of(Vector vector, int index) {
  if constexpr (sizeof(Word) == 8) {
    const auto halves = numeric::bits_as<ulonglong2>(vector);
    return index == 0 ? halves.x : halves.y;
  } else {
    const Word even = index < 2 ? vector.x : vector.z;
    const Word odd = index < 2 ? vector.y : vector.w;
    return index % 2 == 0 ? even : odd;
  }
}

/// Drops the first word and adds a last one.
__device__ __forceinline__ Vector shift_in(Vector vector, std::uint32_t word) {
  return {vector.y, vector.z, vector.w, word};
}
__device__ __forceinline__ Vector shift_in(Vector vector, std::uint64_t word) {
  return {vector.z, vector.w, static_cast<std::uint32_t>(word),
          static_cast<std::uint32_t>(word >> 32)};
}

template <class R>
__device__ __forceinline__ Vector reduce_vector(const ReduceJob& job, int ranks,
                                                const Vector (&inputs)[vector_ranks]) {
  using Word = typename Pack<R::type>::Word;
  constexpr int words = sizeof(Vector) / sizeof(Word);
  // Unrolling them all would double the time that the build takes.
  constexpr bool common = is_floating(R::type) && (R::op == Op::sum || R::op == Op::avg);
  Vector result{};
#pragma unroll(common ? words : 1)
  for (int i = 0; i < words; ++i) {
    const auto input = [&](int rank) { return word_of<Word>(inputs[rank], i); };
    result = shift_in(result, reduce_word<R>(job, ranks, input));
  }
  return result;
}

__device__ __forceinline__ void reduce_vectors(const ReduceJob& job, int pair, int ranks,
                                               int outputs, unsigned bytes) {
  unsigned misalignment = 0;
  for (int rank = 0; rank < ranks; ++rank) misalignment |= low_bits(job.operands[rank].data);
#pragma unroll 1
  for (unsigned at = threadIdx.x * sizeof(Vector); at < bytes;
       at += block_threads * sizeof(Vector)) {
    Vector inputs[vector_ranks];
    // With no branch between them, all the loads are in flight together.
    if (misalignment == 0 && bytes - at >= sizeof(Vector)) {
#pragma unroll
      for (int rank = 0; rank < vector_ranks; ++rank) {
        if (rank < ranks)
          inputs[rank] = *reinterpret_cast<const Vector*>(job.operands[rank].data + at);
      }
    } else {
#pragma unroll
      for (int rank = 0; rank < vector_ranks; ++rank) {
        if (rank < ranks) inputs[rank] = load_vector(job.operands[rank].data + at, bytes - at);
      }
    }
    Vector result;
    with_reducer(pair, [&]<class R>(R) { result = reduce_vector<R>(job, ranks, inputs); });
#pragma unroll 1
    for (int i = 0; i < outputs; ++i) {
      if (job.outputs[i] != nullptr) store_vector(job.outputs[i] + at, bytes - at, result);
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
      const protocol::Operand& operand = job.operands[rank];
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

/// The block reduces `bytes` of each of `ranks` operands into each of `outputs`.
inline __device__ __noinline__ void run_reduce_job(const ReduceJob& job, DataType type, Op op,
                                                   int ranks, int outputs, unsigned bytes) {
  const numeric::TypeAndOp canonical = numeric::canonical(type, op);
  const int pair = static_cast<int>(canonical.type) * op_count + static_cast<int>(canonical.op);
  if (ranks <= vector_ranks) return reduce_vectors(job, pair, ranks, outputs, bytes);
  with_reducer(pair, [&]<class R>(R) { reduce_elements<R>(job, ranks, outputs, bytes); });
}

}  // namespace allfold::cuda

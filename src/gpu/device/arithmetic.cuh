// The contract's arithmetic on vectors in registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/device/codec.cuh"
#include "gpu/device/protocol/block.hpp"
#include "numeric/dispatch.hpp"

namespace allfold::gpu {

using protocol::register_ranks;
using protocol::Vector;

inline constexpr int op_count = all_ops.size();
inline constexpr int pair_count = all_data_types.size() * op_count;

__device__ __forceinline__ int pair_of(numeric::TypeAndOp canonical) {
  return static_cast<int>(canonical.type) * op_count + static_cast<int>(canonical.op);
}

/// Calls `visit(ElementReducer<...>{})` for a canonical pair, found by bisection.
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
      visit(numeric::ElementReducer<type, op>{});
    } else {
      __builtin_unreachable();
    }
  }
}

template <DataType Type>
using TypeTag = std::integral_constant<DataType, Type>;

/// Calls `visit(TypeTag<type>{})` for a type that `is_common_reduction` accepts.
ALLFOLD_FOR_HOST_OR_DEVICE
template <class Visit>
ALLFOLD_HOST_DEVICE auto with_common_type(DataType type, const Visit& visit) {
  if (type == DataType::bfloat16) return visit(TypeTag<DataType::bfloat16>{});
  if (type == DataType::float32) return visit(TypeTag<DataType::float32>{});
  if (type == DataType::float16) return visit(TypeTag<DataType::float16>{});
  if (type == DataType::float8_e4m3) return visit(TypeTag<DataType::float8_e4m3>{});
  return visit(TypeTag<DataType::float8_e5m2>{});
}

/// The same for the types that are wider than a byte.
ALLFOLD_FOR_HOST_OR_DEVICE
template <class Visit>
ALLFOLD_HOST_DEVICE auto with_wide_type(DataType type, const Visit& visit) {
  if (type == DataType::bfloat16) return visit(TypeTag<DataType::bfloat16>{});
  if (type == DataType::float16) return visit(TypeTag<DataType::float16>{});
  return visit(TypeTag<DataType::float32>{});
}

template <class R>
struct CombinePacks {
  __device__ __forceinline__ Pack<R::type> operator()(Pack<R::type> left,
                                                      const Pack<R::type>& right) const {
#pragma unroll
    for (int i = 0; i < Pack<R::type>::size; ++i) {
      left.values[i] = R::combine(left.values[i], right.values[i]);
    }
    return left;
  }
};

/// `input(rank)` is one word of that rank's elements.
template <class R, class Input>
__device__ __forceinline__ auto reduce_word(const protocol::RankOperand* operands, int ranks,
                                            const Input& input) {
  using Values = Pack<R::type>;
  const auto leaf = [&](int rank) {
    Values pack = WordCodec<R::type>::widen(input(rank));
    if constexpr (R::needs_scalars) {
      const auto scalar = numeric::decode_scalar<typename R::Accumulator>(operands[rank].scalar);
#pragma unroll
      for (auto& value : pack.values) value = numeric::multiply(value, scalar);
    }
    return pack;
  };
  Values root = numeric::fold_up_to<register_ranks>(ranks, leaf, CombinePacks<R>{});
  if constexpr (R::op == Op::avg) {
#pragma unroll
    for (auto& value : root.values) value = numeric::divide(value, ranks);
  }
  return WordCodec<R::type>::narrow(root);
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

/// Unrolled for every reducer, it would double the time that the build takes.
template <class R, bool Unrolled>
__device__ __forceinline__ Vector reduce_vector(const protocol::RankOperand* operands, int ranks,
                                                const Vector (&inputs)[register_ranks]) {
  using Word = typename Pack<R::type>::Word;
  constexpr int words = sizeof(Vector) / sizeof(Word);
  Vector result{};
#pragma unroll(Unrolled ? words : 1)
  for (int i = 0; i < words; ++i) {
    const auto input = [&](int rank) { return word_of<Word>(inputs[rank], i); };
    result = shift_in(result, reduce_word<R>(operands, ranks, input));
  }
  return result;
}

/// For a power of two, both the reciprocal and the product are exact, before the one rounding that
/// a division has too. An average is therefore only for exactly `Ranks` ranks.
template <int Ranks>
__device__ __forceinline__ float scale_for(Op op) {
  return op == Op::avg ? 1.0F / Ranks : 1.0F;
}

/// The tree sum of `Ranks` vectors of floats, times `scale`.
template <DataType Type, int Ranks>
__device__ __forceinline__ Vector scaled_sum(const Vector (&inputs)[Ranks], float scale) {
  Vector result{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto leaf = [&](int rank) {
      return WordCodec<Type>::widen(word_of<std::uint32_t>(inputs[rank], i));
    };
    Pack<Type> root =
        numeric::fold_fixed<Ranks>(leaf, CombinePacks<numeric::ElementReducer<Type, Op::sum>>{});
#pragma unroll
    for (float& value : root.values) value = numeric::multiply(value, scale);
    result = shift_in(result, WordCodec<Type>::narrow(root));
  }
  return result;
}

}  // namespace allfold::gpu

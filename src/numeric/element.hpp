// The arithmetic of docs/numerics.md for one element, on host and device:
//
//   using R = ElementReducer<DataType::bfloat16, Op::avg>;
//   auto leaf = [&](int rank) { return R::leaf(inputs[rank][i], scalars[rank]); };
//   output[i] = R::finish(fold(ranks, leaf, R{}), ranks);
#pragma once

#include <cstdint>
#include <type_traits>

#include "allfold/types.hpp"
#include "numeric/division.hpp"
#include "numeric/format.hpp"
#include "numeric/tree.hpp"

namespace allfold::numeric {

/// Unsigned, so that it wraps, and at least as wide as int, so that it is not promoted to one.
template <class Integer>
using Wrapping = std::conditional_t<sizeof(Integer) == 8, std::uint64_t, std::uint32_t>;

// nvcc fuses a plain multiplication and addition, but never its intrinsics.
template <class T>
ALLFOLD_HOST_DEVICE T add(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
#ifdef __CUDA_ARCH__
  } else if constexpr (std::is_same_v<T, float>) {
    return __fadd_rn(a, b);
  } else if constexpr (std::is_same_v<T, double>) {
    return __dadd_rn(a, b);
#endif
  } else {
    return a + b;
  }
}

template <class T>
ALLFOLD_HOST_DEVICE T multiply(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
#ifdef __CUDA_ARCH__
  } else if constexpr (std::is_same_v<T, float>) {
    return __fmul_rn(a, b);
  } else if constexpr (std::is_same_v<T, double>) {
    return __dmul_rn(a, b);
#endif
  } else {
    return a * b;
  }
}

/// Integers round toward zero, and `ranks` need not fit in their type.
template <class T>
ALLFOLD_HOST_DEVICE T divide(T sum, int ranks) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(sum / ranks);
#ifdef __CUDA_ARCH__
  } else if constexpr (std::is_floating_point_v<T>) {
    return divide_without_branches(sum, ranks, __fdividef(1, static_cast<float>(ranks)));
#endif
  } else {
    return sum / static_cast<T>(ranks);
  }
}

/// The minimum or maximum. A NaN wins, and -0 is below +0.
template <Op Which, class T>
ALLFOLD_HOST_DEVICE T extreme(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    using Bits = Wrapping<T>;
    if (a != a) return a;  // NOLINT(misc-redundant-expression)
    if (a == b) {
      const auto x = bits_as<Bits>(a);
      const auto y = bits_as<Bits>(b);
      return bits_as<T>(Which == Op::min ? x | y : x & y);
    }
  }
  return (Which == Op::min ? a < b : b < a) ? a : b;
}

/// Reads a pre-multiplied sum's scalar as scalar.hpp lays it out.
template <class Accumulator>
ALLFOLD_HOST_DEVICE Accumulator decode_scalar(std::uint64_t scalar) {
  if constexpr (std::is_floating_point_v<Accumulator>) {
    return bits_as<Accumulator>(static_cast<Wrapping<Accumulator>>(scalar));
  } else {
    return static_cast<Accumulator>(scalar);
  }
}

/// The inverse of `decode_scalar`.
template <class Accumulator>
ALLFOLD_HOST_DEVICE std::uint64_t scalar_bits(Accumulator value) {
  if constexpr (std::is_floating_point_v<Accumulator>) {
    return bits_as<Wrapping<Accumulator>>(value);
  } else {
    return static_cast<std::make_unsigned_t<Accumulator>>(value);
  }
}

/// One type and operator. An instance is the function that `fold` combines with.
template <DataType Type, Op Operator>
struct ElementReducer {
  using Storage = typename Format<Type>::Storage;
  using Accumulator = typename Format<Type>::Accumulator;
  static constexpr DataType type = Type;
  static constexpr Op op = Operator;
  static constexpr bool needs_scalars = op == Op::premul_sum;

  /// One rank's input as a leaf of the tree. Only the pre-multiplied sum reads `scalar`.
  ALLFOLD_HOST_DEVICE static Accumulator leaf(Storage value, std::uint64_t scalar = 0) {
    const Accumulator wide = Format<Type>::widen(value);
    return needs_scalars ? multiply(wide, decode_scalar<Accumulator>(scalar)) : wide;
  }

  ALLFOLD_HOST_DEVICE static Accumulator combine(Accumulator a, Accumulator b) {
    if constexpr (op == Op::min || op == Op::max) {
      return extreme<op>(a, b);
    } else if constexpr (op == Op::prod) {
      return multiply(a, b);
    } else if constexpr (op == Op::bit_and) {
      return a & b;
    } else if constexpr (op == Op::bit_xor) {
      return a ^ b;
    } else if constexpr (op == Op::bit_or || type == DataType::boolean) {
      return a | b;
    } else {
      return add(a, b);
    }
  }

  /// The result, from the root of the tree.
  ALLFOLD_HOST_DEVICE static Storage finish(Accumulator root, int ranks) {
    return Format<Type>::narrow(op == Op::avg ? divide(root, ranks) : root);
  }

  ALLFOLD_HOST_DEVICE Accumulator operator()(Accumulator a, Accumulator b) const {
    return combine(a, b);
  }
};

}  // namespace allfold::numeric

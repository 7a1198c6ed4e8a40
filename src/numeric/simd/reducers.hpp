// `ElementReducer` for a whole vector: `leaf`, then the call operator to combine, then `finish`.
// Each is made from the number of ranks, and `uses_floats` says whether the floating-point mode
// matters.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "numeric/dispatch.hpp"
#include "numeric/element.hpp"
#include "numeric/simd/codec.hpp"
#include "numeric/simd/vector.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {

template <DataType Type, Op Operator>
class FloatArithmetic {
  using Float = typename Format<Type>::Accumulator;
  using Value = decltype(VectorCodec<Type>::widen(nullptr));
  /// A sum or an average of scaled values is the scaled result, exactly. A product is not.
  static constexpr bool rescales =
      VectorCodec<Type>::scale != 1 && (Operator == Op::prod || Operator == Op::premul_sum);

 public:
  static constexpr bool uses_floats = true;

  explicit FloatArithmetic(int ranks)
      : adds_two_(ranks == 2 && (Operator == Op::sum || Operator == Op::avg)),
        divides_((ranks & (ranks - 1)) != 0),
        factor_(Operator != Op::avg || divides_ ? static_cast<Float>(ranks)
                                                : 1 / static_cast<Float>(ranks)) {}

  static Value leaf(const std::byte* from, std::uint64_t scalar) {
    Value value = VectorCodec<Type>::widen(from);
    if constexpr (rescales) value = value * (1 / VectorCodec<Type>::scale);
    if constexpr (Operator == Op::premul_sum) {
      value = value * __builtin_bit_cast(Float, static_cast<Wrapping<Float>>(scalar));
    }
    return value;
  }

  Value operator()(Value a, Value b) const { return Operator == Op::prod ? a * b : a + b; }

  [[nodiscard]] Bytes finish(Value root) const {
    if constexpr (rescales) root = root * VectorCodec<Type>::scale;
    if constexpr (Operator == Op::avg) root = divides_ ? root / factor_ : root * factor_;
    if constexpr (size_of(Type) == 1) {
      if (!adds_two_) root = round_to_odd(root);
    }
    return VectorCodec<Type>::narrow(root);
  }

 private:
  bool adds_two_;
  /// Multiplying by the reciprocal is faster, and the same for a power of two.
  bool divides_;
  Float factor_;
};

/// The result is one of the inputs, so nothing is widened: each becomes an integer key, and the
/// greatest key wins.
template <DataType Type, Op Operator>
class FloatExtreme {
  using Key = std::make_signed_t<typename Format<unsigned_type(size_of(Type))>::Storage>;
  static constexpr Key nan = static_cast<Key>(Format<Type>::nan);
  static constexpr Key last_number = static_cast<Key>(Format<Type>::infinite);

  static Vector<Key> flip_negatives(Vector<Key> bits) { return bits < 0 ? bits ^ nan : bits; }
  static Vector<Key> orient(Vector<Key> keys) { return Operator == Op::min ? ~keys : keys; }

 public:
  static constexpr bool uses_floats = false;

  explicit FloatExtreme(int /*ranks*/) {}

  static Vector<Key> leaf(const std::byte* from, std::uint64_t /*scalar*/) {
    const auto bits = load<Vector<Key>>(from);
    return (bits & nan) > last_number ? splat(nan) : orient(flip_negatives(bits));
  }

  Vector<Key> operator()(Vector<Key> a, Vector<Key> b) const { return greater(a, b); }

  static Bytes finish(Vector<Key> root) {
    return as<std::uint8_t>(root == nan ? root : flip_negatives(orient(root)));
  }
};

/// Divides toward zero. CPUs have no vector division of integers, but a truncated floating-point
/// quotient is exact when the dividend fits in the mantissa.
template <class Integer>
Vector<Integer> divide_lanes(Vector<Integer> sums, int ranks) {
  if constexpr (sizeof(Integer) == 8) {
    return sums / static_cast<Integer>(ranks);
  } else if constexpr (sizeof(Integer) == 4) {
#ifdef ALLFOLD_NEON
    // It converts only between lanes of one width.
    using Extending = std::conditional_t<std::is_signed_v<Integer>, std::int64_t, std::uint64_t>;
    const auto divide_upper = [&](Vector<std::uint64_t> pairs) {
      const auto real = __builtin_convertvector(as<Extending>(pairs) >> 32, Vector<double>);
      return as<Integer>(
          __builtin_convertvector(real / static_cast<double>(ranks), Vector<Extending>));
    };
    const auto pairs = as<std::uint64_t>(sums);
    return __builtin_shufflevector(divide_upper(pairs << 32), divide_upper(pairs), 0, 4, 2, 6);
#else
    // In halves: without optimisation, GCC 12 crashes on a conversion to two AVX-512 vectors.
    using Half = Vector<Integer, vector_bytes / 2>;
    const auto divide_half = [&](Half half) {
      const auto wide = __builtin_convertvector(half, Vector<double>);
      return __builtin_convertvector(wide / static_cast<double>(ranks), Half);
    };
    const auto halves = __builtin_bit_cast(VectorPair<Half>, sums);
    return __builtin_bit_cast(
        Vector<Integer>, (VectorPair<Half>{divide_half(halves.first), divide_half(halves.second)}));
#endif
  } else {
    using Extending = std::conditional_t<std::is_signed_v<Integer>, std::int32_t, std::uint32_t>;
    constexpr int bits = 8 * sizeof(Integer);
    Words quotients{};
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += bits) {
      const auto part = as<Extending>(as<std::uint32_t>(sums) << shift) >> (32 - bits);
      const auto real = __builtin_convertvector(as<std::int32_t>(part), Floats);
      const auto whole =
          __builtin_convertvector(real / static_cast<float>(ranks), Vector<std::int32_t>);
      quotients |= as<std::uint32_t>(whole) << (32 - bits) >> shift;
    }
    return as<Integer>(quotients);
  }
}

template <DataType Type, Op Operator>
class IntegerArithmetic {
  using Integer = typename Format<Type>::Storage;
  using Lane = std::make_unsigned_t<Integer>;
  using Value = Vector<Lane>;

 public:
  static constexpr bool uses_floats = Operator == Op::avg;

  explicit IntegerArithmetic(int ranks) : ranks_(ranks) {}

  static Value leaf(const std::byte* from, std::uint64_t scalar) {
    const auto value = load<Value>(from);
    if constexpr (Type == DataType::boolean) return lesser(value, splat<Lane>(1));
    if constexpr (Operator == Op::premul_sum) return value * static_cast<Lane>(scalar);
    return value;
  }

  Value operator()(Value a, Value b) const {
    if constexpr (Operator == Op::min) return as<Lane>(lesser(as<Integer>(a), as<Integer>(b)));
    if constexpr (Operator == Op::max) return as<Lane>(greater(as<Integer>(a), as<Integer>(b)));
    if constexpr (Operator == Op::prod) return a * b;
    if constexpr (Operator == Op::bit_and) return a & b;
    if constexpr (Operator == Op::bit_or) return a | b;
    if constexpr (Operator == Op::bit_xor) return a ^ b;
    return a + b;
  }

  [[nodiscard]] Bytes finish(Value root) const {
    if constexpr (Operator == Op::avg) {
      return as<std::uint8_t>(divide_lanes<Integer>(as<Integer>(root), ranks_));
    }
    return as<std::uint8_t>(root);
  }

 private:
  int ranks_;
};

/// For a canonical pair (dispatch.hpp).
template <DataType Type, Op Operator>
using VectorReducer = std::conditional_t<
    !is_floating(Type), IntegerArithmetic<Type, Operator>,
    std::conditional_t<Operator == Op::min || Operator == Op::max, FloatExtreme<Type, Operator>,
                       FloatArithmetic<Type, Operator>>>;

}  // namespace allfold::numeric::ALLFOLD_SIMD

// `Format` for a whole vector of floats. `VectorCodec<Type>::widen` gives the elements times
// `scale`, and `narrow` expects the same. A NaN given to `narrow` is quiet, or comes straight from
// `widen`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "numeric/format.hpp"
#include "numeric/simd/half.hpp"
#include "numeric/simd/lanes.hpp"
#include "numeric/simd/vector.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {

/// The upper and lower halves of the lanes of two vectors, as lanes of type `Lane`: those of the
/// first in the even places, those of the second in the odd ones.
template <class Lane>
struct Split {
  template <class V>
  Split(V even, V odd) {
    const VectorPair<Vector<Lane>> halves = transpose_halves(even, odd);
    lower = halves.first;
    upper = halves.second;
  }

  /// `upper`, rounded to nearest even. Only signed lanes compare in one instruction.
  [[nodiscard]] Vector<Lane> rounded() const {
    constexpr Lane tie = Lane{1} << (8 * sizeof(Lane) - 1);
    return upper - as<Lane>(as<std::make_signed_t<Lane>>((lower | (upper & 1)) ^ tie) > 0);
  }

  Vector<Lane> upper;
  Vector<Lane> lower;
};

/// `result`, with the canonical NaN wherever `tested` is above `infinity` in magnitude.
template <class Lane>
Bytes mark_nans(Vector<Lane> result, Vector<Lane> tested, Lane infinity) {
  using Signed = std::make_signed_t<Lane>;
  constexpr Lane nan = static_cast<Lane>(-1) >> 1;
  return as<std::uint8_t>(as<Signed>(tested & nan) > static_cast<Signed>(infinity) ? splat(nan)
                                                                                   : result);
}

struct Unscaled {
  static constexpr float scale = 1;
};

template <DataType Type>
struct VectorCodec : Unscaled {
  using Float = typename Format<Type>::Accumulator;

  static Vector<Float> widen(const std::byte* from) { return load<Vector<Float>>(from); }
  static Bytes narrow(Vector<Float> value) {
    const Vector<Float> nan = as<Float>(splat(Format<Type>::nan));
    return as<std::uint8_t>(value != value ? nan : value);  // NOLINT(misc-redundant-expression)
  }
};

template <>
struct VectorCodec<DataType::bfloat16> : Unscaled {
  static VectorPair<Floats> widen(const std::byte* from) {
    const auto words = load<Words>(from);
    return {as<float>(words << 16), as<float>(words & 0xFFFF'0000)};
  }
  static Bytes narrow(VectorPair<Floats> value) {
    Split<std::uint16_t> split(as<std::uint32_t>(value.first), as<std::uint32_t>(value.second));
    return mark_nans<std::uint16_t>(split.rounded(), split.upper, 0x7F80);
  }
};

template <>
struct VectorCodec<DataType::float16> : Unscaled {
  static VectorPair<Floats> widen(const std::byte* from) {
    return load_halves(from, [](auto halves) { return halves; });
  }
  static Bytes narrow(VectorPair<Floats> value) {
    const Shorts halves = narrow_halves(value);
    return mark_nans<std::uint16_t>(halves, halves, 0x7C00);
  }
};

// Both float8 formats travel by way of float16, which CPUs convert. So `narrow` rounds twice, and
// what it is given must have been through `round_to_odd`, unless it is the sum of just two values:
// that has too few significant bits to come near a tie without being exact.

/// Keeps 6 mantissa bits, and sets the last if any was dropped. float16 holds that exactly down to
/// half of the smallest float8, so rounding it again to 2 or 3 bits is like rounding once.
inline Floats round_to_odd(Floats value) {
  constexpr std::uint32_t dropped = (1U << 17) - 1;
  const Words bits = as<std::uint32_t>(value);
  return as<float>((bits | ((bits & dropped) + dropped)) & ~dropped);
}

template <class V>
VectorPair<V> round_to_odd(VectorPair<V> value) {
  return {round_to_odd(value.first), round_to_odd(value.second)};
}

/// e5m2 is the upper byte of a float16.
template <>
struct VectorCodec<DataType::float8_e5m2> : Unscaled {
  static VectorPair<VectorPair<Floats>> widen(const std::byte* from) {
    return {load_halves(from, [](auto shorts) { return shorts << 8; }),
            load_halves(from, [](auto shorts) { return shorts & 0xFF00; })};
  }
  static Bytes narrow(VectorPair<VectorPair<Floats>> value) {
    Split<std::uint8_t> split(saturate_halves(value.first), saturate_halves(value.second));
    const auto has_room = as<std::int8_t>(split.upper & 0x7F) < 0x7B;
    return mark_nans<std::uint8_t>(has_room ? split.rounded() : split.upper, split.upper, 0x7C);
  }
};

/// With a fifth exponent bit of zero, e4m3 is a float16 of 1/256 its value.
template <>
struct VectorCodec<DataType::float8_e4m3> {
  static constexpr float scale = 0x1p-8F;

  /// `shifted` is the code, as a signed number, times 128.
  static VectorPair<Floats> widen_shifted(Shorts shifted) {
    // It has a copy of the sign in the fifth bit. Adding one to the code flips that copy for NaN
    // alone, so the exclusive or leaves the bit set for NaN and clear for all else.
    return widen_halves(shifted ^ ((shifted + 0x80) & 0x4000));
  }
  static VectorPair<VectorPair<Floats>> widen(const std::byte* from) {
    const VectorPair<Shorts> shifted = signed_bytes_times_128(load<Shorts>(from));
    return {widen_shifted(shifted.first), widen_shifted(shifted.second)};
  }
  static Bytes narrow(VectorPair<VectorPair<Floats>> value) {
    const Split<std::uint8_t> split(narrow_halves(value.first), narrow_halves(value.second));
    // The code's last bit is the first of `lower`, so that has a tie at 0x40 and one at 0xC0.
    const Bytes doubled = split.upper + split.upper;
    const auto centred = as<std::int8_t>(split.lower ^ 0x80);
    const Bytes rounded =
        doubled - as<std::uint8_t>(centred > -0x40) - as<std::uint8_t>(centred > 0x3F);
    const Bytes code = lesser(rounded, splat<std::uint8_t>(0x7E));
    return mark_nans<std::uint8_t>(code | (split.upper & 0x80), split.upper, 0x7C);
  }
};

}  // namespace allfold::numeric::ALLFOLD_SIMD

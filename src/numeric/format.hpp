// How each element type is stored, widened to its accumulator and narrowed back, on host and
// device. On the host, these assume the default floating-point mode (float_mode.hpp).
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "allfold/types.hpp"

#ifdef __CUDACC__
#define ALLFOLD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ALLFOLD_HOST_DEVICE inline
#endif

namespace allfold::numeric {

/// `std::bit_cast`, which device code cannot call.
template <class To, class From>
ALLFOLD_HOST_DEVICE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline constexpr std::uint32_t float_sign = 0x8000'0000;
inline constexpr std::uint32_t float_infinity = 0x7F80'0000;
inline constexpr std::uint32_t float_nan = 0x7FFF'FFFF;

/// The constants of a float with a narrower exponent than float32's.
template <int ExponentBits, int MantissaBits>
struct FloatLayout {
  static constexpr int width = 1 + ExponentBits + MantissaBits;
  static constexpr int bias = (1 << (ExponentBits - 1)) - 1;
  static constexpr int dropped_bits = 23 - MantissaBits;
  static constexpr std::uint32_t nan = (1U << (width - 1)) - 1;
  static constexpr std::uint32_t top_exponent = nan >> MantissaBits << MantissaBits;
  /// The rest are float32 bits. This one turns a shifted exponent into float32's.
  static constexpr std::uint32_t rebias = std::uint32_t{127 - bias} << 23;
  static constexpr std::uint32_t smallest_normal = rebias + (1U << 23);
  /// Its last place is worth the smallest subnormal, so adding it rounds to a subnormal.
  static constexpr std::uint32_t subnormal_anchor = smallest_normal + (dropped_bits << 23);

  /// The float32 bits of a finite code with no sign.
  ALLFOLD_HOST_DEVICE static std::uint32_t widen_magnitude(std::uint32_t code) {
    if (code >> MantissaBits != 0) return (code << dropped_bits) + rebias;
    return bits_as<std::uint32_t>(bits_as<float>(subnormal_anchor + code) -
                                  bits_as<float>(subnormal_anchor));
  }

  /// Rounds to nearest even as if the exponent had no upper limit.
  ALLFOLD_HOST_DEVICE static std::uint32_t round_magnitude(std::uint32_t bits) {
    if (bits < smallest_normal) {
      return bits_as<std::uint32_t>(bits_as<float>(bits) + bits_as<float>(subnormal_anchor)) -
             subnormal_anchor;
    }
    const std::uint32_t half = (1U << (dropped_bits - 1)) - 1 + (bits >> dropped_bits & 1);
    return (bits - rebias + half) >> dropped_bits;
  }
};

/// `Overflow` is the code for a finite value beyond the range, and `Infinite` for an infinite one.
template <class Bits, int ExponentBits, int MantissaBits, Bits Overflow, Bits Infinite>
struct SmallFloatFormat : FloatLayout<ExponentBits, MantissaBits> {
  using Base = FloatLayout<ExponentBits, MantissaBits>;
  using Storage = Bits;
  using Accumulator = float;
  static constexpr std::uint32_t overflow = Overflow;
  static constexpr std::uint32_t infinite = Infinite;
  static constexpr bool has_infinity = Infinite == Base::top_exponent;

  ALLFOLD_HOST_DEVICE static float widen(Storage value) {
    const std::uint32_t sign = std::uint32_t{value} << (32 - Base::width) & float_sign;
    const std::uint32_t code = value & Base::nan;
    if (code > infinite) return bits_as<float>(sign | float_nan);
    if (has_infinity && code == infinite) return bits_as<float>(sign | float_infinity);
    return bits_as<float>(sign | Base::widen_magnitude(code));
  }

  ALLFOLD_HOST_DEVICE static Storage narrow(float value) {
    const auto bits = bits_as<std::uint32_t>(value);
    const std::uint32_t sign = (bits & float_sign) >> (32 - Base::width);
    const std::uint32_t magnitude = bits & ~float_sign;
    if (magnitude > float_infinity) return Base::nan;
    if (magnitude == float_infinity) return static_cast<Storage>(sign | infinite);
    const std::uint32_t code = Base::round_magnitude(magnitude);
    return static_cast<Storage>(sign | (code < overflow ? code : overflow));
  }
};

template <class Integer>
struct IntegerFormat {
  using Storage = Integer;
  using Accumulator = Integer;
  ALLFOLD_HOST_DEVICE static Integer widen(Integer value) { return value; }
  ALLFOLD_HOST_DEVICE static Integer narrow(Integer value) { return value; }
};

template <class Float, class Bits, Bits Infinite>
struct WideFloatFormat {
  using Storage = Float;
  using Accumulator = Float;
  static constexpr Bits nan = ~Bits{0} >> 1;
  static constexpr Bits infinite = Infinite;
  ALLFOLD_HOST_DEVICE static Float widen(Float value) { return value; }
  ALLFOLD_HOST_DEVICE static Float narrow(Float value) {
    // NOLINTNEXTLINE(misc-redundant-expression)
    return bits_as<Float>(value != value ? nan : bits_as<Bits>(value));
  }
};

/// Has the types `Storage` and `Accumulator`; `widen`, which is exact; and `narrow`, which rounds
/// to nearest even and makes every NaN canonical.
template <DataType Type>
struct Format;

// clang-format off
template <> struct Format<DataType::int8> : IntegerFormat<std::int8_t> {};
template <> struct Format<DataType::uint8> : IntegerFormat<std::uint8_t> {};
template <> struct Format<DataType::int16> : IntegerFormat<std::int16_t> {};
template <> struct Format<DataType::uint16> : IntegerFormat<std::uint16_t> {};
template <> struct Format<DataType::int32> : IntegerFormat<std::int32_t> {};
template <> struct Format<DataType::uint32> : IntegerFormat<std::uint32_t> {};
template <> struct Format<DataType::int64> : IntegerFormat<std::int64_t> {};
template <> struct Format<DataType::uint64> : IntegerFormat<std::uint64_t> {};
template <> struct Format<DataType::float8_e4m3> : SmallFloatFormat<std::uint8_t, 4, 3, 0x7E, 0x7E> {};
template <> struct Format<DataType::float8_e5m2> : SmallFloatFormat<std::uint8_t, 5, 2, 0x7B, 0x7C> {};
template <> struct Format<DataType::float32> : WideFloatFormat<float, std::uint32_t, float_infinity> {};
template <> struct Format<DataType::float64> : WideFloatFormat<double, std::uint64_t, 0x7FFULL << 52> {};
// clang-format on

template <>
struct Format<DataType::boolean> : IntegerFormat<std::uint8_t> {
  ALLFOLD_HOST_DEVICE static std::uint8_t widen(std::uint8_t value) { return value != 0 ? 1 : 0; }
};

template <>
struct Format<DataType::float16> : SmallFloatFormat<std::uint16_t, 5, 10, 0x7C00, 0x7C00> {
#ifdef __CUDA_ARCH__
  // The GPU's conversions follow the contract, down to the NaN that they make.
  ALLFOLD_HOST_DEVICE static float widen(Storage value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
  }
  ALLFOLD_HOST_DEVICE static Storage narrow(float value) {
    Storage bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
#endif
};

template <>
struct Format<DataType::bfloat16> {
  using Storage = std::uint16_t;
  using Accumulator = float;
  static constexpr Storage nan = 0x7FFF;
  static constexpr Storage infinite = 0x7F80;

  ALLFOLD_HOST_DEVICE static float widen(Storage value) {
    return bits_as<float>(std::uint32_t{value} << 16);
  }
  ALLFOLD_HOST_DEVICE static Storage narrow(float value) {
    const auto bits = bits_as<std::uint32_t>(value);
    return value != value ? nan : static_cast<Storage>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }
};

}  // namespace allfold::numeric

// Between float16 and float32: by the CPU where it can, else as format.hpp does it.
//
// `load_halves` widens what `prepare` makes of each 16 bits in memory. `narrow_halves` rounds to
// nearest even. `saturate_halves` needs a value that is exact in float16, or whose rounding does
// not matter, and keeps a finite one finite. Both make NaNs quiet.
#pragma once

#include <cstdint>

#if defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
#elif defined(ALLFOLD_NEON)
#include <arm_neon.h>
#endif

#include "numeric/format.hpp"
#include "numeric/simd/vector.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {

#if defined(__AVX512BW__)

// The masked forms, because the plain ones trip GCC 12's warning about uninitialised values.
inline Floats widen_part(__m256i halves) { return _mm512_maskz_cvtph_ps(0xFFFF, halves); }

inline VectorPair<Floats> widen_halves(Shorts halves) {
  const auto all = reinterpret_cast<__m512i>(halves);
  return {widen_part(_mm512_maskz_extracti64x4_epi64(0xFF, all, 0)),
          widen_part(_mm512_maskz_extracti64x4_epi64(0xFF, all, 1))};
}

template <int Rounding>
Shorts convert_to_halves(VectorPair<Floats> floats) {
  const __m256i low = _mm512_maskz_cvtps_ph(0xFFFF, floats.first, Rounding);
  const __m256i high = _mm512_maskz_cvtps_ph(0xFFFF, floats.second, Rounding);
  return as<std::uint16_t>(_mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512(low), high, 1));
}

#elif defined(__AVX2__) && defined(__F16C__)

inline Floats widen_part(__m128i halves) { return _mm256_cvtph_ps(halves); }

inline VectorPair<Floats> widen_halves(Shorts halves) {
  const auto all = reinterpret_cast<__m256i>(halves);
  return {widen_part(_mm256_castsi256_si128(all)), widen_part(_mm256_extracti128_si256(all, 1))};
}

template <int Rounding>
Shorts convert_to_halves(VectorPair<Floats> floats) {
  return as<std::uint16_t>(_mm256_set_m128i(_mm256_cvtps_ph(floats.second, Rounding),
                                            _mm256_cvtps_ph(floats.first, Rounding)));
}

#endif

#if defined(__AVX2__) && defined(__F16C__)

/// Whether a pair has the first elements and then the last, rather than the even and the odd ones.
inline constexpr bool halves_keep_order = true;

/// Loading each half of the vector by itself is cheaper than taking the vector apart.
template <class Prepare>
VectorPair<Floats> load_halves(const std::byte* from, const Prepare& prepare) {
  using Part = Vector<std::uint16_t, vector_bytes / 2>;
  using Register = Vector<long long, vector_bytes / 2>;
  return {widen_part(reinterpret_cast<Register>(prepare(load<Part>(from)))),
          widen_part(reinterpret_cast<Register>(prepare(load<Part>(from + sizeof(Part)))))};
}

inline Shorts narrow_halves(VectorPair<Floats> floats) {
  return convert_to_halves<_MM_FROUND_TO_NEAREST_INT>(floats);
}
inline Shorts saturate_halves(VectorPair<Floats> floats) {
  return convert_to_halves<_MM_FROUND_TO_ZERO>(floats);
}

#elif defined(ALLFOLD_NEON)

inline constexpr bool halves_keep_order = true;

inline VectorPair<Floats> widen_halves(Shorts halves) {
  const auto all = reinterpret_cast<float16x8_t>(halves);
  return {vcvt_f32_f16(vget_low_f16(all)), vcvt_high_f32_f16(all)};
}

template <class Prepare>
VectorPair<Floats> load_halves(const std::byte* from, const Prepare& prepare) {
  return widen_halves(prepare(load<Shorts>(from)));
}

inline Shorts narrow_halves(VectorPair<Floats> floats) {
  return as<std::uint16_t>(vcvt_high_f16_f32(vcvt_f16_f32(floats.first), floats.second));
}

/// The conversion cannot round toward zero, so a finite value that overflows is stepped back.
inline Shorts saturate_halves(VectorPair<Floats> floats) {
  const Shorts halves = narrow_halves(floats);
  const Shorts exponents =
      vuzp2q_u16(as<std::uint16_t>(floats.first), as<std::uint16_t>(floats.second));
  return halves + as<std::uint16_t>(((halves << 1) == 0xF800) & ((exponents << 1) < 0xFF00));
}

#else

inline constexpr bool halves_keep_order = false;

using Half = Format<DataType::float16>;

/// Compares magnitudes as signed numbers, since SSE2 has no unsigned comparison.
inline Vector<std::int32_t> is_below(Words magnitude, std::uint32_t limit) {
  return as<std::int32_t>(magnitude) < static_cast<std::int32_t>(limit);
}

/// Widens the upper half of each word.
inline Floats widen_upper(Words words) {
  const Words shifted = (words & 0x7FFF'0000) >> (16 - Half::dropped_bits);
  const Floats subnormal =
      as<float>(shifted + Half::smallest_normal) - as<float>(splat(Half::smallest_normal));
  const Words finite =
      is_below(shifted, 1U << 23) ? as<std::uint32_t>(subnormal) : shifted + Half::rebias;
  const auto is_finite = is_below(shifted, Half::top_exponent << Half::dropped_bits);
  return as<float>(finite | (~as<std::uint32_t>(is_finite) & float_infinity) |
                   (words & float_sign));
}

/// Narrows into the lower half of each word.
inline Words narrow_to_lower(Floats floats, std::uint32_t overflow) {
  const Words sign = as<std::uint32_t>(floats) & float_sign;
  const Words magnitude = as<std::uint32_t>(floats) ^ sign;
  const Words anchor = splat(Half::subnormal_anchor);
  const Words subnormal = as<std::uint32_t>(as<float>(magnitude) + as<float>(anchor)) - anchor;
  const Words half = (magnitude >> Half::dropped_bits & 1) + ((1U << (Half::dropped_bits - 1)) - 1);
  const Words normal = (magnitude - Half::rebias + half) >> Half::dropped_bits;
  const Words code = is_below(magnitude, Half::smallest_normal) ? subnormal : normal;
  const Words finite = is_below(code, overflow) ? code : splat(overflow);
  const Words special = magnitude == float_infinity ? splat(Half::infinite) : splat(Half::nan);
  return (is_below(magnitude, float_infinity) ? finite : special) | sign >> 16;
}

inline VectorPair<Floats> widen_halves(Shorts halves) {
  const Words words = as<std::uint32_t>(halves);
  return {widen_upper(words << 16), widen_upper(words)};
}

template <class Prepare>
VectorPair<Floats> load_halves(const std::byte* from, const Prepare& prepare) {
  return widen_halves(prepare(load<Shorts>(from)));
}

inline Shorts convert_to_halves(VectorPair<Floats> floats, std::uint32_t overflow) {
  return as<std::uint16_t>(narrow_to_lower(floats.first, overflow) |
                           narrow_to_lower(floats.second, overflow) << 16);
}
inline Shorts narrow_halves(VectorPair<Floats> floats) {
  return convert_to_halves(floats, Half::infinite);
}
inline Shorts saturate_halves(VectorPair<Floats> floats) {
  return convert_to_halves(floats, Half::infinite - 1);
}

#endif

}  // namespace allfold::numeric::ALLFOLD_SIMD

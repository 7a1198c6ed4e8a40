// Moves between lanes of different widths, for which the compiler does not find the best
// instructions by itself.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(ALLFOLD_NEON)
#include <arm_neon.h>
#endif

#include "numeric/simd/vector.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {

// `transpose_halves` gives the lower halves of two vectors' lanes, and the upper ones. Those of
// `even` go to the even places.

#if defined(ALLFOLD_NEON)

inline VectorPair<Shorts> transpose_halves(Words even, Words odd) {
  return {vtrn1q_u16(as<std::uint16_t>(even), as<std::uint16_t>(odd)),
          vtrn2q_u16(as<std::uint16_t>(even), as<std::uint16_t>(odd))};
}
inline VectorPair<Bytes> transpose_halves(Shorts even, Shorts odd) {
  return {vtrn1q_u8(as<std::uint8_t>(even), as<std::uint8_t>(odd)),
          vtrn2q_u8(as<std::uint8_t>(even), as<std::uint8_t>(odd))};
}

#elif defined(__AVX2__) && !defined(__AVX512BW__)

inline VectorPair<Shorts> transpose_halves(Words even, Words odd) {
  const auto blend = [](Words low, Words high) {
    return as<std::uint16_t>(_mm256_blend_epi16(as<long long>(low), as<long long>(high), 0xAA));
  };
  return {blend(even, odd << 16), blend(even >> 16, odd)};
}
inline VectorPair<Bytes> transpose_halves(Shorts even, Shorts odd) {
  const auto sorted = [](Shorts shorts) {
    const __m128i lower_then_upper =
        _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    return _mm256_shuffle_epi8(as<long long>(shorts),
                               _mm256_set_m128i(lower_then_upper, lower_then_upper));
  };
  return {as<std::uint8_t>(_mm256_unpacklo_epi8(sorted(even), sorted(odd))),
          as<std::uint8_t>(_mm256_unpackhi_epi8(sorted(even), sorted(odd)))};
}

#else

inline VectorPair<Shorts> transpose_halves(Words even, Words odd) {
  return {as<std::uint16_t>((even & 0xFFFF) | odd << 16),
          as<std::uint16_t>(even >> 16 | (odd & 0xFFFF'0000))};
}
inline VectorPair<Bytes> transpose_halves(Shorts even, Shorts odd) {
  return {as<std::uint8_t>((even & 0xFF) | odd << 8), as<std::uint8_t>(even >> 8 | (odd & 0xFF00))};
}

#endif

/// The even bytes and the odd ones.
inline VectorPair<Shorts> signed_bytes_times_128(Shorts pairs) {
#if defined(__AVX2__)
  const auto multiply = [&](std::uint16_t factors) {
#if defined(__AVX512BW__)
    return as<std::uint16_t>(
        _mm512_maddubs_epi16(as<long long>(splat(factors)), as<long long>(pairs)));
#else
    return as<std::uint16_t>(
        _mm256_maddubs_epi16(as<long long>(splat(factors)), as<long long>(pairs)));
#endif
  };
  return {multiply(0x0080), multiply(0x8000)};
#else
  return {as<std::uint16_t>(as<std::int16_t>(pairs << 8) >> 1),
          as<std::uint16_t>(as<std::int16_t>(pairs & 0xFF00) >> 1)};
#endif
}

}  // namespace allfold::numeric::ALLFOLD_SIMD

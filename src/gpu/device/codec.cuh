// Widens and narrows a word of elements at once, with the bits of numeric/format.hpp.
#pragma once

#include <cstdint>
#include <type_traits>

#include "numeric/format.hpp"

namespace allfold::gpu {

/// The accumulators for one word of elements.
template <DataType Type>
struct Pack {
  using Storage = typename numeric::Format<Type>::Storage;
  using Word = std::conditional_t<sizeof(Storage) == 8, std::uint64_t, std::uint32_t>;
  static constexpr int size = sizeof(Word) / sizeof(Storage);

  typename numeric::Format<Type>::Accumulator values[size];
};

template <DataType Type>
struct ElementCodec {
  using Format = numeric::Format<Type>;
  using Storage = typename Format::Storage;
  using Word = typename Pack<Type>::Word;
  static constexpr int size = Pack<Type>::size;

  __device__ __forceinline__ static Pack<Type> widen(Word word) {
    Pack<Type> pack;
    if constexpr (size == 1) {
      pack.values[0] = Format::widen(numeric::bits_as<Storage>(word));
    } else {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        pack.values[i] = Format::widen(static_cast<Storage>(word >> i * 32 / size));
      }
    }
    return pack;
  }

  __device__ __forceinline__ static Word narrow(const Pack<Type>& pack) {
    if constexpr (size == 1) {
      return numeric::bits_as<Word>(Format::narrow(pack.values[0]));
    } else {
      Word word = 0;
#pragma unroll
      for (int i = 0; i < size; ++i) {
        const auto bits =
            static_cast<std::make_unsigned_t<Storage>>(Format::narrow(pack.values[i]));
        word |= Word{bits} << i * 32 / size;
      }
      return word;
    }
  }
};

template <DataType Type>
struct WordCodec : ElementCodec<Type> {};

/// Before Hopper, float8 takes dozens of instructions.
#if __CUDA_ARCH__ >= 900
template <DataType Type>
inline constexpr bool has_packed_conversions = true;
#else
template <DataType Type>
inline constexpr bool has_packed_conversions = size_of(Type) > 1;
#endif

template <DataType Type>
__device__ __forceinline__ Pack<Type> widen_halves(std::uint32_t low, std::uint32_t high) {
  const auto first = ElementCodec<DataType::float16>::widen(low);
  const auto second = ElementCodec<DataType::float16>::widen(high);
  return {first.values[0], first.values[1], second.values[0], second.values[1]};
}

// The packed conversions round to nearest even and make the contract's NaN.
#if __CUDA_ARCH__ >= 800
template <>
struct WordCodec<DataType::bfloat16> : ElementCodec<DataType::bfloat16> {
  __device__ __forceinline__ static Word narrow(const Pack<DataType::bfloat16>& pack) {
    Word word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pack.values[1]), "f"(pack.values[0]));
    return word;
  }
};

template <>
struct WordCodec<DataType::float16> : ElementCodec<DataType::float16> {
  __device__ __forceinline__ static Word narrow(const Pack<DataType::float16>& pack) {
    Word word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pack.values[1]), "f"(pack.values[0]));
    return word;
  }
};
#endif

template <>
struct WordCodec<DataType::float8_e4m3> : ElementCodec<DataType::float8_e4m3> {
  using E4M3 = Pack<DataType::float8_e4m3>;

#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ static E4M3 widen(Word word) {
    Word low, high;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(low) : "h"(static_cast<std::uint16_t>(word)));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(high) : "h"(static_cast<std::uint16_t>(word >> 16)));
    return widen_halves<DataType::float8_e4m3>(low, high);
  }

  __device__ __forceinline__ static Word narrow(const E4M3& pack) {
    const float* value = pack.values;
    std::uint16_t low, high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(value[1]), "f"(value[0]));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(value[3]), "f"(value[2]));
    return Word{high} << 16 | low;
  }
#else
  /// Read as a float16, the same exponent and mantissa give 2^-8 of the value.
  __device__ __forceinline__ static E4M3 widen(Word word) {
    const auto as_halves = [](Word bytes) {
      const Word magnitudes = (bytes & 0x7F00'7F00) >> 1;
      const Word nans = (magnitudes + 0x0080'0080) & 0x4000'4000;
      return (bytes & 0x8000'8000) | magnitudes | nans;
    };
    E4M3 pack = widen_halves<DataType::float8_e4m3>(as_halves(__byte_perm(word, 0, 0x1404)),
                                                    as_halves(__byte_perm(word, 0, 0x3424)));
#pragma unroll
    for (float& value : pack.values) value = __fmul_rn(value, 256);
    return pack;
  }
#endif
};

template <>
struct WordCodec<DataType::float8_e5m2> : ElementCodec<DataType::float8_e5m2> {
  using E5M2 = Pack<DataType::float8_e5m2>;

  /// An e5m2 is the high byte of a float16.
  __device__ __forceinline__ static E5M2 widen(Word word) {
    return widen_halves<DataType::float8_e5m2>(__byte_perm(word, 0, 0x1404),
                                               __byte_perm(word, 0, 0x3424));
  }

#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ static Word narrow(const E5M2& pack) {
    const float* value = pack.values;
    std::uint16_t low, high;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(low) : "f"(value[1]), "f"(value[0]));
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(high) : "f"(value[3]), "f"(value[2]));
    Word word = Word{high} << 16 | low;
    // The instruction saturates infinity too, whose code is the next one.
#pragma unroll
    for (int i = 0; i < size; ++i) word += isinf(value[i]) ? Word{1} << i * 8 : 0;
    return word;
  }
#endif
};

}  // namespace allfold::gpu

// What the check for NaN and infinity, and `check_equal`, compute of each element, on the CPU and
// on the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/non_finite.hpp"
#include "numeric/format.hpp"
#include "util/math.hpp"

namespace allfold::numeric {

/// Without its sign, the least code of a float type that is not finite.
constexpr std::uint64_t least_non_finite(DataType type) {
  switch (type) {
    case DataType::float8_e4m3: return 0x7F;
    case DataType::float8_e5m2: return 0x7C;
    case DataType::float16: return 0x7C00;
    case DataType::bfloat16: return 0x7F80;
    case DataType::float32: return 0x7F80'0000;
    default: return 0x7FF0'0000'0000'0000;
  }
}

/// The first among the elements `begin`, `begin + step` and so on below `end`.
template <class Bits>
ALLFOLD_HOST_DEVICE NonFiniteElement find_among(const ScannedRun& run, std::size_t begin,
                                                std::size_t end, std::size_t step) {
  constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  const auto least = static_cast<Bits>(least_non_finite(run.type));
  const auto* const codes = reinterpret_cast<const Bits*>(run.data);
  // With no exit from this loop, its loads overlap.
  Bits greatest = 0;
  for (std::size_t index = begin; index < end; index += step) {
    const Bits magnitude = codes[index] & (sign - 1);
    greatest = magnitude > greatest ? magnitude : greatest;
  }
  for (std::size_t index = begin; greatest >= least && index < end; index += step) {
    const Bits magnitude = codes[index] & (sign - 1);
    if (magnitude < least) continue;
    const bool is_nan = magnitude > least || run.type == DataType::float8_e4m3;
    return NonFiniteElement::at(run.first + index, is_nan ? NonFiniteElement::nan
                                                   : codes[index] == magnitude
                                                       ? NonFiniteElement::infinity
                                                       : NonFiniteElement::negative_infinity);
  }
  return {0};
}

ALLFOLD_HOST_DEVICE NonFiniteElement find_non_finite(const ScannedRun& run, std::size_t begin,
                                                     std::size_t end, std::size_t step) {
  switch (size_of(run.type)) {
    case 1: return find_among<std::uint8_t>(run, begin, end, step);
    case 2: return find_among<std::uint16_t>(run, begin, end, step);
    case 4: return find_among<std::uint32_t>(run, begin, end, step);
    default: return find_among<std::uint64_t>(run, begin, end, step);
  }
}

/// The first in all of them, on the CPU.
NonFiniteElement find_non_finite(std::span<const ScannedRun> runs);

/// A buffer whose blocks each get a digest.
struct DigestedBuffer {
  static constexpr std::size_t word_bytes = sizeof(std::uint64_t);

  [[nodiscard]] constexpr std::size_t blocks() const { return divide_up(bytes, block_bytes); }

  const std::byte* data;
  std::size_t bytes;
  /// A whole number of words.
  std::size_t block_bytes;
};

/// A block's digest is the sum of this over its words. It takes those at the bytes `begin`,
/// `begin + step` and so on below `end`. Each word goes through a bijection that depends on its
/// place, so a change to any one word changes the digest.
ALLFOLD_HOST_DEVICE std::uint64_t digest_of(const DigestedBuffer& buffer, std::size_t begin,
                                            std::size_t end, std::size_t step) {
  constexpr std::size_t width = DigestedBuffer::word_bytes;
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(buffer.data) % width == 0;
  std::uint64_t sum = 0;
  for (std::size_t at = begin; at < end && at < buffer.bytes; at += step) {
    std::uint64_t word = 0;
    if (is_aligned && at + width <= buffer.bytes) {
      memcpy(&word, __builtin_assume_aligned(buffer.data + at, width), width);
    } else {
      for (std::size_t i = 0; i < width && at + i < buffer.bytes; ++i)
        word |= static_cast<std::uint64_t>(buffer.data[at + i]) << (8 * i);
    }
    const std::uint64_t place = mix_into(0, at);
    sum += mix_into(place, mix_into(place, word ^ word >> 32U));
  }
  return sum;
}

}  // namespace allfold::numeric

#pragma once

#include <cstddef>
#include <cstdint>

namespace allfold {

constexpr std::size_t divide_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step;
}

constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return divide_up(value, step) * step;
}

constexpr std::size_t round_down(std::size_t value, std::size_t step) {
  return value / step * step;
}

/// Adds a value to a running checksum in which order matters.
constexpr std::uint64_t mix_into(std::uint64_t checksum, std::uint64_t value) {
  const std::uint64_t product = (checksum + value + 1) * 0x9E37'79B9'7F4A'7C15;
  return product ^ product >> 29U;
}

}  // namespace allfold

// Writes and checks long test buffers quickly. The sanitizers see one access for each block of
// words, and so find the same faults as in a plain loop, in a fraction of the time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace allfold::test {

/// The words `first`, `first + step`, and so on, wrapping.
struct Ramp {
  std::uint32_t first = 0;
  std::uint32_t step = 0;

  [[nodiscard]] std::uint32_t at(std::size_t index) const;
  void write(std::span<std::uint32_t> words) const;
  /// How many of `words`, from the front, are this ramp's.
  [[nodiscard]] std::size_t matching(std::span<const std::uint32_t> words) const;
};

}  // namespace allfold::test

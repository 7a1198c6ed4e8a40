// What the check for NaN and infinity scans, and what it finds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/call.hpp"

namespace allfold {

/// Consecutive floats of a reduction's input.
struct ScannedRun {
  const std::byte* data;
  std::size_t count;
  /// The number of the first in the caller's buffer.
  std::size_t first;
  DataType type;
};

/// Whether the check applies to the call, which is then so on every rank.
bool reduces_floats(const Call& call);
/// All that `rank` of `ranks` brings to such a call.
std::vector<ScannedRun> runs_of_input(const Call& call, int rank, int ranks);

/// An element's number and its value in one word, which is greater for an earlier element.
struct NonFiniteElement {
  enum Value : std::uint8_t { nan = 1, infinity, negative_infinity };

  static constexpr NonFiniteElement at(std::size_t number, Value value) {
    return {~std::uint64_t{number} << 2U | value};
  }
  /// Such as "a NaN at element 7".
  [[nodiscard]] std::string describe() const;

  /// 0 for none.
  std::uint64_t bits;
};

}  // namespace allfold

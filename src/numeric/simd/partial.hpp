// Loads and stores of less than a vector that touch nothing else.
//
// The bytes are covered by two pieces of one power-of-two size, one at each end, which may overlap.
// Each holds whole elements, and an element's result does not depend on its lane. Masked accesses
// would be shorter, but they can pull in the next cache line, which another core may be writing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "numeric/simd/vector.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {

using Longs = Vector<std::uint64_t>;

/// Two pieces of the size of `Piece`, each in a 64-bit lane.
template <class Piece>
struct SmallEnds {
  static Longs read(const std::byte* from, std::size_t size) {
    return Longs{load<Piece>(from), load<Piece>(from + size - sizeof(Piece))};
  }
  static void write(std::byte* to, std::size_t size, Longs lanes) {
    store(to, static_cast<Piece>(lanes[0]));
    store(to + size - sizeof(Piece), static_cast<Piece>(lanes[1]));
  }
};

/// Two pieces of as many 64-bit lanes as there are indices.
template <std::size_t... Lane>
struct LargeEnds {
  static constexpr std::size_t count = sizeof...(Lane);
  using Piece = Vector<std::uint64_t, 8 * count>;

  static Longs read(const std::byte* from, std::size_t size) {
    const auto head = load<Piece>(from);
    const auto tail = load<Piece>(from + size - sizeof(Piece));
    return Longs{head[Lane]..., tail[Lane]...};
  }
  static void write(std::byte* to, std::size_t size, Longs lanes) {
    store(to, Piece{lanes[Lane]...});
    store(to + size - sizeof(Piece), Piece{lanes[count + Lane]...});
  }
};

/// Calls `visitor` with the kind of ends that cover `size` bytes, which are `Least` or more.
template <std::size_t Least = 1, class Visitor>
void with_ends(std::size_t size, const Visitor& visitor) {
  if constexpr (vector_bytes > 32) {
    if (size > 32) return visitor(LargeEnds<0, 1, 2, 3>{});
  }
  if constexpr (vector_bytes > 16) {
    if (size > 16) return visitor(LargeEnds<0, 1>{});
  }
  if (Least >= 8 || size >= 8) return visitor(SmallEnds<std::uint64_t>{});
  if (Least >= 4 || size >= 4) return visitor(SmallEnds<std::uint32_t>{});
  if (size >= 2) return visitor(SmallEnds<std::uint16_t>{});
  return visitor(SmallEnds<std::uint8_t>{});
}

}  // namespace allfold::numeric::ALLFOLD_SIMD

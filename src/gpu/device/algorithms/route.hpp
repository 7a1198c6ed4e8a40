// Which bytes of a rank's input go to which rank, and where in its output theirs belong. With
// this, one algorithm serves every collective.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace allfold::algorithms {

struct Range {
  std::size_t offset;
  std::size_t bytes;

  /// The part of this range that `window`, counted from its start, covers.
  [[nodiscard]] constexpr Range clip(Range window) const {
    const std::size_t skipped = std::min(window.offset, bytes);
    return {offset + skipped, std::min(window.bytes, bytes - skipped)};
  }
};

/// One of a rank's two buffers, as a piece for each rank.
struct Side {
  static constexpr int everyone = -1;
  static constexpr int nobody = -2;

  /// The one rank that has a piece, or else one of the two above.
  int only = nobody;
  /// Whether all pieces are the whole buffer.
  bool whole = true;
};

struct Route {
  Side input, output;
  /// The size of each piece; of the longest, if they are uneven.
  std::size_t bytes;
  /// Null, or for each rank the input piece and then the output piece.
  const Range* uneven;

  [[nodiscard]] constexpr Range sent_to(int rank) const {
    return uneven != nullptr ? uneven[2 * rank] : even_piece(input, rank);
  }
  [[nodiscard]] constexpr Range received_from(int rank) const {
    return uneven != nullptr ? uneven[2 * rank + 1] : even_piece(output, rank);
  }

 private:
  [[nodiscard]] constexpr Range even_piece(Side side, int rank) const {
    if (side.only != Side::everyone && side.only != rank) return {0, 0};
    return {side.whole ? 0 : rank * bytes, bytes};
  }
};

}  // namespace allfold::algorithms

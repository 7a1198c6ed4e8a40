// A call's route (core/route.hpp) as plain data, which a kernel takes as an argument.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/route.hpp"

namespace allfold::algorithms {

/// One of a rank's two buffers, as a piece for each rank.
struct RouteSide {
  static constexpr int everyone = -1;
  static constexpr int nobody = -2;

  /// The one rank that has a piece, or else one of the two above.
  int only = nobody;
  /// Whether all pieces are the whole buffer.
  bool whole = true;
};

struct KernelRoute {
  RouteSide input, output;
  /// The size of each piece; of the longest, if they are uneven.
  std::size_t bytes;
  /// Null, or for each rank the input piece and then the output piece.
  const ByteRange* uneven;

  [[nodiscard]] constexpr ByteRange sent_to(int rank) const {
    return uneven != nullptr ? uneven[2 * rank] : even_piece(input, rank);
  }
  [[nodiscard]] constexpr ByteRange received_from(int rank) const {
    return uneven != nullptr ? uneven[2 * rank + 1] : even_piece(output, rank);
  }

 private:
  [[nodiscard]] constexpr ByteRange even_piece(RouteSide side, int rank) const {
    if (side.only != RouteSide::everyone && side.only != rank) return {0, 0};
    return {side.whole ? 0 : rank * bytes, bytes};
  }
};

}  // namespace allfold::algorithms

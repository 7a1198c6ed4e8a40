// Many short copies in one kernel.
#pragma once

#include <cstddef>

namespace allfold::keyed {

struct Move {
  void* to;
  const void* from;
  std::size_t bytes;
};

/// As many as fit in a kernel's arguments.
struct MoveList {
  static constexpr std::size_t capacity = 168;

  Move moves[capacity];
};

inline constexpr unsigned threads_per_move = 256;

/// Takes (MoveList), with a block for each move.
const void* move_list_kernel();

}  // namespace allfold::keyed

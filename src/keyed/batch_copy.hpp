// Many short copies in one kernel.
#pragma once

#include <cstddef>

namespace allfold::keyed {

struct CopyRange {
  void* to;
  const void* from;
  std::size_t bytes;
};

/// As many as fit in a kernel's arguments.
struct CopyList {
  static constexpr std::size_t capacity = 168;

  CopyRange copies[capacity];
};

inline constexpr unsigned threads_per_copy = 256;

/// Takes (CopyList), with a block for each copy.
const void* copy_list_kernel();

}  // namespace allfold::keyed

#pragma once

#include "allfold/types.hpp"

namespace allfold {

/// The type in which a subtree's result travels without changing a bit of the whole tree's.
constexpr DataType partial_type(DataType type, Op op) {
  const bool rounds = is_floating(type) && size_of(type) < 4 && op != Op::min && op != Op::max;
  return rounds ? DataType::float32 : type;
}

}  // namespace allfold

// The operands of a reduction that runs in stages (plan/schedule.hpp).
#pragma once

#include <cstddef>

#include "allfold/types.hpp"

namespace allfold {

/// The type in which a subtree's result travels without changing a bit of the whole tree's.
constexpr DataType partial_type(DataType type, Op op) {
  const bool rounds = is_floating(type) && size_of(type) < 4 && op != Op::min && op != Op::max;
  return rounds ? DataType::float32 : type;
}

/// Whether leaves, subtrees and the root all look alike.
constexpr bool partials_are_results(DataType type, Op op) {
  return partial_type(type, op) == type && op != Op::avg && op != Op::premul_sum;
}

/// An input or the output of one node of the reduction tree.
struct FoldBuffer {
  std::byte* data = nullptr;
  /// It holds a subtree's result, in `partial_type`. Otherwise it holds the call's own type: one
  /// rank's input, or the final result.
  bool partial = false;
};

}  // namespace allfold

// The operands of a reduction that runs in stages (plan/schedule.hpp).
#pragma once

#include <cstddef>
#include <cstdint>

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

/// Whether the type shares its accumulator, float32, with others.
constexpr bool accumulates_in_float32(DataType type) {
  return is_floating(type) && type != DataType::float64;
}

/// The bytes in an element of each thing that a fold reads or writes.
struct FoldWidths {
  [[nodiscard]] constexpr unsigned of_source(bool is_partial) const {
    return is_partial ? partial : input;
  }
  [[nodiscard]] constexpr unsigned of_output(bool is_partial) const {
    return is_partial ? partial : result;
  }

  std::uint8_t input, partial, result;
};

/// The arithmetic that all nodes of one tree share.
struct FoldRule {
  DataType type;
  /// It differs from `type` only in a call with parts.
  DataType result_type;
  Op op;
  /// The ranks or parts of the whole tree, by which an average divides.
  int leaves;
  /// For the operands of a pre-multiplied sum that are not partial.
  std::uint64_t scalar;

  [[nodiscard]] constexpr FoldWidths widths() const {
    return {static_cast<std::uint8_t>(size_of(type)),
            static_cast<std::uint8_t>(size_of(partial_type(type, op))),
            static_cast<std::uint8_t>(size_of(result_type))};
  }
  /// Whether the result is the one leaf, bit for bit.
  [[nodiscard]] constexpr bool copies() const {
    return leaves == 1 && result_type == type && op != Op::premul_sum;
  }
};

/// An input or the output of one node of the reduction tree.
struct FoldBuffer {
  std::byte* data = nullptr;
  /// It holds a subtree's result, in `partial_type`. Otherwise it holds one leaf of the tree, or
  /// the final result.
  bool partial = false;
};

/// One part on its way onto an accumulator's stack of partials.
struct StackPush {
  FoldRule rule;
  /// If not null, it stands in for the rule's scalar.
  const void* scalar_address;
  const std::byte* part;
  /// The result's place. The `merges` values that the part joins lie from here on.
  std::byte* to;
  std::size_t stride;
  std::size_t count;
  int merges;
  /// The part is kept as it is.
  bool copies;
};

}  // namespace allfold

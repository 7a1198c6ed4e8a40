// Reductions over parts (docs/parts.md). The parts are the leaves of the tree. A rank folds the
// largest subtrees that it holds, and only their values travel.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "allfold/types.hpp"
#include "core/fold.hpp"

namespace allfold {

/// The tree can be folded on a stack, from left to right. This many times, the top two values are
/// combined once leaf `index` of `leaves` has been pushed.
constexpr int merges_after(int index, int leaves) {
  int merges = 0;
  for (; (index & 1) != 0 || (index != 0 && leaves == index + 1); index >>= 1) {
    merges += index & 1;
    leaves = (leaves + 1) >> 1;
  }
  return merges;
}

/// The most values on that stack.
inline constexpr int most_stacked = 13;

/// A node of the tree whose leaves are all on one rank.
struct Subtree {
  int first;
  int parts;
  int rank;
  /// As `merges_after`, where the subtrees are what is pushed.
  int merges;
  /// Its value is in `partial_type`. Otherwise it is one part, as the caller passed it.
  bool partial;
  /// The bytes in an element of each earlier subtree of its rank, added up.
  std::uint32_t offset;
};

/// How the parts are dealt out to the ranks, for one type and operator.
class Dealing {
 public:
  /// `counts` has each rank's number of parts, and adds up to at least 1.
  Dealing(std::span<const int> counts, DataType type, Op op);

  [[nodiscard]] int parts() const { return subtrees_.back().first + subtrees_.back().parts; }
  /// In the order of their parts.
  [[nodiscard]] std::span<const Subtree> subtrees() const { return subtrees_; }
  [[nodiscard]] std::span<const Subtree> of_rank(int rank) const;
  /// Those below a node of the tree that is not below any of them.
  [[nodiscard]] std::span<const Subtree> below(int first, int parts) const;
  /// The most bytes that any rank sends for one element.
  [[nodiscard]] std::size_t most_bytes() const { return most_bytes_; }
  /// Whether subtree r is rank r's only one, all have one type, and they are joined like leaves.
  [[nodiscard]] bool is_regular() const;
  [[nodiscard]] std::uint64_t checksum() const { return checksum_; }

 private:
  std::vector<Subtree> subtrees_;
  std::size_t most_bytes_ = 0;
  std::uint64_t checksum_ = 0;
};

/// What a call with parts has beyond an ordinary one.
struct CallParts {
  /// For one of this rank's subtrees, the number of its first buffer in the input.
  [[nodiscard]] std::size_t buffer_of(const Subtree& own) const {
    const Subtree* const start = dealing.of_rank(own.rank).data();
    return is_folded ? &own - start : own.first - start->first;
  }
  /// How many buffers it has there.
  [[nodiscard]] int buffers_of(const Subtree& own) const { return is_folded ? 1 : own.parts; }

  Dealing dealing;
  /// In a `reduce`, only the root knows it.
  DataType output_type;
  /// The bytes from one buffer of the input to the next.
  std::size_t stride;
  /// The input holds the values of this rank's subtrees, and not their parts.
  bool is_folded = false;
};

/// A buffer that is pushed, and the merges that follow.
template <class Buffer>
struct TreeOperand {
  Buffer buffer;
  int merges;
};

/// Appends the operands that stand for a subtree: `buffer(i)`, for each of `buffers` leaves.
template <class Operands, class BufferAt>
void add_operands(Operands& operands, int buffers, int merges, const BufferAt& buffer) {
  for (int index = 0; index < buffers; ++index)
    operands.push_back({buffer(index), merges_after(index, buffers)});
  operands.back().merges += merges;
}

/// The most sources of one step of `fold_in_steps`.
inline constexpr int most_step_sources = 8;

/// Whether `operands` are joined as the leaves of a tree of their own would be.
template <class Operand>
bool are_like_leaves(std::span<const Operand> operands) {
  const auto count = static_cast<int>(operands.size());
  for (int index = 0; index + 1 < count; ++index) {
    if (operands[index].merges != merges_after(index, count)) return false;
  }
  return operands.back().merges >= merges_after(count - 1, count);
}

/// Folds `operands` into one value, by steps that each fold a few buffers like leaves.
/// `step(sources, place)` returns the buffer with their value. `place` is the position of that on
/// the stack, which may be the first source's too, or -1 in the last step.
template <class Buffer, class Step>
void fold_in_steps(std::span<const TreeOperand<Buffer>> operands, const Step& step) {
  std::array<Buffer, most_stacked + most_step_sources> stack{};
  int top = 0;
  while (!operands.empty()) {
    std::size_t count = std::min<std::size_t>(operands.size(), most_step_sources);
    while (!are_like_leaves(operands.first(count))) --count;
    const auto sources = static_cast<int>(count);
    for (const auto& operand : operands.first(count)) stack[top++] = operand.buffer;
    int merges = operands[count - 1].merges - merges_after(sources - 1, sources);
    operands = operands.subspan(count);
    const auto fold_top = [&](int many) {
      top -= many;
      const bool is_last = operands.empty() && top == 0;
      stack[top] = step(std::span<const Buffer>{stack}.subspan(top, many), is_last ? -1 : top);
      ++top;
    };
    if (sources > 1 || (operands.empty() && top == 1)) fold_top(sources);
    for (; merges > 0 && top > 1; --merges) fold_top(2);
  }
}

}  // namespace allfold

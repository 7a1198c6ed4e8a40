// How a rank that reduces gets at the operands on its host, which are its ranks' inputs or parts.
#pragma once

#include <cstddef>
#include <vector>

#include "plan/schedule_builder.hpp"

namespace allfold::plan {

/// Where an element is in an input or in each part, and in the memory to which that is offered.
struct InputPosition {
  std::size_t offset;
  std::size_t staged_at;
};

class HostOperands {
 public:
  /// A rank offers at most `staged` elements of its input, and folds at most `folded` at a time.
  HostOperands(ScheduleBuilder& builder, std::size_t staged, std::size_t folded)
      : builder_(builder), parts_(builder.call.parts.get()), staged_(staged), folded_(folded) {}

  /// What the value of a node with this many operands is.
  [[nodiscard]] Content content_of(int operands) const {
    return operands > 1 || builder_.call.op == Op::premul_sum ? Content::partials : Content::inputs;
  }

  /// Offers this rank's input to its host, or else the values of its subtrees.
  void offer(InputPosition at, Length length);

  // These two come after the hop that follows.

  /// For an operand that is a node by itself.
  [[nodiscard]] BufferRef input(int operand, InputPosition at) const;
  /// For a node whose operands are all on this host.
  void fold(const TreeNode& node, InputPosition at, BufferRef to, Length length);

 private:
  using Operands = std::vector<TreeOperand<BufferRef>>;

  [[nodiscard]] BufferRef staged(BufferRef slot, const Subtree& subtree, InputPosition at) const;
  void add(Operands& operands, const Subtree& subtree, InputPosition at) const;
  void fold(const Operands& operands, BufferRef to, Length length);

  ScheduleBuilder& builder_;
  const CallParts* parts_;
  std::size_t staged_;
  std::size_t folded_;
  /// For each place on the stack of `fold_in_steps`.
  std::vector<BufferRef> stack_;
};

}  // namespace allfold::plan

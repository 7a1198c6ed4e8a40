// Reducing a tree in stages, with the bits of reducing it at once.
#pragma once

#include <span>

#include "allfold/options.hpp"
#include "core/fold.hpp"
#include "core/parts.hpp"

namespace allfold::numeric {

/// Reduces `count` elements of `operands` in the tree's order. The only inputs that a
/// pre-multiplied sum takes are this rank's own. The output may be exactly one of the operands.
/// `cold_input` is as in `Reduction`.
void fold_partials(InstructionSet instruction_set, const FoldRule& rule,
                   std::span<const FoldBuffer> operands, FoldBuffer output, std::size_t count,
                   const std::byte* cold_input = nullptr);

using SubtreeOperand = TreeOperand<FoldBuffer>;

/// The same for subtrees of any sizes that make up one node, in one pass over memory.
void fold_subtrees(InstructionSet instruction_set, const FoldRule& rule,
                   std::span<const SubtreeOperand> operands, FoldBuffer output, std::size_t count);

/// The rule must have the scalar.
void push_part(InstructionSet instruction_set, const StackPush& push);

}  // namespace allfold::numeric

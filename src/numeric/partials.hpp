// Reducing a tree in stages, with the bits of reducing it at once.
#pragma once

#include <span>

#include "allfold/options.hpp"
#include "core/call.hpp"
#include "core/fold.hpp"

namespace allfold::numeric {

/// Reduces `count` elements of `operands` in the tree's order, as a part of `call` on `ranks`
/// ranks. The only input that a pre-multiplied sum takes is this rank's own. The output may be
/// exactly one of the operands. `cold_input` is as in `Reduction`.
void fold_partials(InstructionSet instruction_set, const Call& call, int ranks,
                   std::span<const FoldBuffer> operands, FoldBuffer output, std::size_t count,
                   const std::byte* cold_input = nullptr);

}  // namespace allfold::numeric

// Reducing a tree in stages, with the bits of reducing it at once.
#pragma once

#include <span>

#include "allfold/options.hpp"
#include "core/call.hpp"
#include "core/fold.hpp"

namespace allfold::numeric {

/// Reduces `count` elements of `operands` in the tree's order, as a part of `call` on `ranks`
/// ranks. The only input that a pre-multiplied sum takes is this rank's own.
void fold_partials(InstructionSet instruction_set, const Call& call, int ranks,
                   std::span<const FoldBuffer> operands, FoldBuffer output, std::size_t count);

}  // namespace allfold::numeric

// Reducing a tree in stages, with the bits of reducing it at once.
#pragma once

#include "allfold/options.hpp"
#include "core/reducer.hpp"

namespace allfold::numeric {

/// `Reducer::fold` on the calling thread.
void fold_partials(InstructionSet instruction_set, const Call& call, int ranks,
                   std::span<const FoldBuffer> operands, FoldBuffer output, std::size_t count);

}  // namespace allfold::numeric

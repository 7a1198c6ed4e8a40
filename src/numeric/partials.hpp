// Reducing a tree in stages, with the bits of reducing it at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "allfold/options.hpp"
#include "allfold/types.hpp"

namespace allfold::numeric {

struct Operand {
  const std::byte* data = nullptr;
  /// A subtree's result, in `partial_type`; otherwise one rank's input.
  bool partial = false;
};

/// One reduction, as one of its ranks sees it.
struct StagedReduction {
  /// Folds `operands` into a subtree's result or, at the root, into the final one. The only input
  /// that a pre-multiplied sum takes is this rank's own.
  void fold(std::span<const Operand> operands, std::byte* output, bool is_root,
            std::size_t count) const;

  InstructionSet instruction_set;
  DataType type;
  Op op;
  int ranks;
  std::uint64_t scalar;
};

}  // namespace allfold::numeric

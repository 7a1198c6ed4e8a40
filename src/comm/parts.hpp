// The arguments of a reduction over parts.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "comm/call_builder.hpp"

namespace allfold::comm {

/// Checks `parts`, and returns the first one in the builder's `send`. On a rank that has none, that
/// has no address, and `otherwise` elements.
Argument one_part(const CallBuilder& builder, Parts parts, std::size_t otherwise);

/// Gives a call its parts, unless it is an ordinary reduction. Its type and operator must be set.
void set_parts(Call& call, Parts parts, DataType output_type, std::size_t stride,
               bool is_folded = false);

/// What the reductions differ in.
struct PartsTarget {
  CallKind kind;
  Buffer recv;
  Stream stream;
  int root = 0;
  /// For `reduce_scatter_uneven`.
  Pieces pieces{};
};

/// An accumulator's buffers, as the input of a call.
struct AccumulatedInput {
  std::shared_ptr<const void> memory;
  std::size_t count;
  DataType type;
  /// As in `CallParts`.
  std::size_t stride;
  bool is_folded;
};

void submit_accumulated(CommunicatorState& state, const AccumulatedInput& input, Parts parts,
                        const ReduceOp& op, const PartsTarget& target);

}  // namespace allfold::comm

// Runs every rank's schedules on symbols in place of numbers. Each send waits for its receive.
#pragma once

#include <vector>

#include "plan/multihost_plan.hpp"

namespace allfold::test {

/// The contract's tree over a run of ranks or parts, of the inputs at one byte offset.
struct Symbol {
  bool operator==(const Symbol&) const = default;

  short first = 0;
  /// 0 for memory that holds nothing.
  short ranks = 0;
  unsigned offset : 31 = 0;
  unsigned partial : 1 = 0;
};

struct Outcome {
  /// By rank and byte offset.
  std::vector<std::vector<Symbol>> outputs;
  /// By host.
  std::vector<std::size_t> bytes_sent;
  std::size_t most_peers = 0;
  std::size_t most_steps = 0;
  /// Whether each rank has heard, through others, from all.
  std::vector<bool> heard_all;
};

/// Replaces the plan's, so that a few elements have several chunks and rails.
struct Cutting {
  std::size_t step;
  bool uses_all_rails = true;
};

/// Every buffer or part has `bytes`. Throws std::logic_error for a fold that is no node of the
/// tree, a transfer or a hop without its match, or a read of the wrong memory.
Outcome run_symbolically(const std::vector<Call>& calls, const plan::MultihostTopology& topology,
                         std::size_t bytes, const Cutting& cutting);

}  // namespace allfold::test

// The nodes of the contract's tree, as runs of ranks.
#pragma once

#include <bit>
#include <vector>

#include "plan/drafter.hpp"

namespace allfold::plan {

struct Subtree {
  [[nodiscard]] bool holds(int rank) const { return rank >= first && rank < first + ranks; }
  [[nodiscard]] Subtree left() const {
    return {first, static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks - 1)))};
  }
  [[nodiscard]] Subtree right() const { return {first + left().ranks, ranks - left().ranks}; }

  int first = 0;
  int ranks = 1;
};

/// From the largest subtree around the drafter's rank that lies on one host, up to the root.
inline std::vector<Subtree> path_to_root(const Drafter& drafter) {
  std::vector<Subtree> path{{0, drafter.hosts.ranks()}};
  while (!drafter.hosts.together(path.back().first, path.back().ranks)) {
    const Subtree node = path.back();
    path.push_back(node.left().holds(drafter.rank) ? node.left() : node.right());
  }
  return {path.rbegin(), path.rend()};
}

/// Only a rank knows its own scalar, so it multiplies its inputs before they travel.
inline bool is_partial(const Drafter& drafter, Subtree node) {
  return node.ranks > 1 || drafter.call.op == Op::premul_sum;
}

/// The rank's inputs as they travel.
inline Place make_leaf(Drafter& drafter, Place input, std::size_t count) {
  if (!is_partial(drafter, {drafter.rank, 1})) return input;
  const Place leaf = drafter.scratch(count, true);
  drafter.fold({input}, leaf, count);
  return leaf;
}

}  // namespace allfold::plan

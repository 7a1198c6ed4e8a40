// The reduction tree of docs/numerics.md as the hosts see it. Its leaves are the largest subtrees
// that lie on one host. It says which host sends which node's value to which, whatever the call.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "core/parts.hpp"
#include "plan/hosts.hpp"

namespace allfold::plan {

/// A run of the reduction's operands, which are ranks or parts. A leaf has no children.
struct TreeNode {
  [[nodiscard]] bool holds(int operand) const {
    return operand >= first && operand < first + operands;
  }
  [[nodiscard]] bool is_leaf() const { return left < 0; }

  int first = 0;
  int operands = 1;
  /// That of its first operand.
  int host = 0;
  int left = -1;
  int right = -1;
  int height = 0;
};

/// One of a power of two of equal parts of a buffer.
struct TreeSlice {
  int position = 0;
  int parts = 1;
};

/// Host `from` gives `to` a slice of a node's value. If they are one host, it keeps the slice.
struct TreeEdge {
  /// Every host takes the steps in ascending order, so that none can wait for a later one.
  int step;
  int node;
  int from;
  int to;
  TreeSlice slice;
};

/// One way to reduce the tree.
struct TreePattern {
  /// By host, the edges that it is on, in the order of their steps. The first lead up to the root's
  /// value. The second then give every host all of the result.
  std::vector<std::vector<TreeEdge>> upward, downward;
  /// The hosts that compute the root's value. In halving each has one slice, in this order, and a
  /// host may come several times. In doubling each has all of it.
  std::vector<int> owners;

  /// Bounds for any host on its upward edges: their number, and in whole buffers how much it sends
  /// and receives, and how much it keeps.
  std::size_t most_edges = 0;
  double most_moved = 0;
  double most_kept = 0;
};

struct HostTree {
  /// Its operands are the ranks, or with a `dealing` their parts.
  explicit HostTree(const Hosts& hosts, const Dealing* dealing = nullptr);

  [[nodiscard]] bool has_every_host() const { return std::ranges::count(first_operands, -1) == 0; }
  [[nodiscard]] int root() const { return static_cast<int>(nodes.size()) - 1; }

  /// Children come before their parents.
  std::vector<TreeNode> nodes;
  /// By host, or -1 for one with no operand. That host is on no upward edge.
  std::vector<int> first_operands;
  /// Recursive halving sends the least, and recursive doubling takes half its steps.
  TreePattern halving, doubling;
};

}  // namespace allfold::plan

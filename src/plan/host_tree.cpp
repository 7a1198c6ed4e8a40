#include "plan/host_tree.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <set>

namespace allfold::plan {
namespace {

/// The most hosts that one scatters to in a step.
constexpr int fan_out = 8;
/// A node's edges take at most this many steps.
constexpr int steps_per_height = 8;

/// `homes` has the host of each operand.
int add_nodes(std::vector<TreeNode>& nodes, std::span<const int> homes, int first, int operands) {
  TreeNode node{first, operands, homes[first]};
  if (std::ranges::count(homes.subspan(first, operands), node.host) != operands) {
    const auto half = static_cast<int>(std::bit_floor(static_cast<unsigned>(operands - 1)));
    node.left = add_nodes(nodes, homes, first, half);
    node.right = add_nodes(nodes, homes, first + half, operands - half);
    node.height = std::max(nodes[node.left].height, nodes[node.right].height) + 1;
  }
  nodes.push_back(node);
  return static_cast<int>(nodes.size()) - 1;
}

/// A node and the hosts that have its value.
struct OwnedNode {
  [[nodiscard]] int count() const { return static_cast<int>(owners.size()); }

  int node;
  std::vector<int> owners;
};

/// Siblings with equally many owners: each pair of owners halves its slice.
std::vector<int> halve(const OwnedNode& left, const OwnedNode& right, int step,
                       std::vector<TreeEdge>& edges) {
  std::vector<int> owners;
  for (int position = 0; position < 2 * left.count(); ++position) {
    owners.push_back((position % 2 == 0 ? left : right).owners[position / 2]);
    for (const OwnedNode* child : {&left, &right}) {
      edges.push_back({step,
                       child->node,
                       child->owners[position / 2],
                       owners.back(),
                       {position, 2 * left.count()}});
    }
  }
  return owners;
}

/// The sibling with fewer owners scatters its value over the other's.
std::vector<int> absorb(const OwnedNode& large, const OwnedNode& small, int step,
                        std::vector<TreeEdge>& edges) {
  for (int position = 0; position < large.count(); ++position) {
    const int owner = large.owners[position];
    edges.push_back({step, large.node, owner, owner, {position, large.count()}});
  }
  for (OwnedNode senders = small; senders.count() < large.count(); ++step) {
    const int parts = std::min(senders.count() * fan_out, large.count());
    std::vector<int> receivers;
    for (int position = 0; position < parts; ++position) {
      receivers.push_back(large.owners[position * (large.count() / parts)]);
      edges.push_back({step,
                       small.node,
                       senders.owners[position / (parts / senders.count())],
                       receivers.back(),
                       {position, parts}});
    }
    senders.owners = std::move(receivers);
  }
  return large.owners;
}

std::vector<int> join_by_halving(const OwnedNode& left, const OwnedNode& right, int step,
                                 std::vector<TreeEdge>& edges) {
  if (left.count() == right.count()) return halve(left, right, step, edges);
  return left.count() > right.count() ? absorb(left, right, step, edges)
                                      : absorb(right, left, step, edges);
}

/// Owners swap whole values in pairs. Those without a partner drop out.
std::vector<int> join_by_doubling(const OwnedNode& left, const OwnedNode& right, int step,
                                  std::vector<TreeEdge>& edges) {
  std::vector<int> owners;
  std::set<int> served;
  for (int pair = 0; pair < std::min(left.count(), right.count()); ++pair) {
    for (const int owner : {left.owners[pair], right.owners[pair]}) {
      if (!served.insert(owner).second) continue;
      owners.push_back(owner);
      edges.push_back({step, left.node, left.owners[pair], owner, {}});
      edges.push_back({step, right.node, right.owners[pair], owner, {}});
    }
  }
  return owners;
}

std::vector<std::vector<TreeEdge>> by_host(const std::vector<TreeEdge>& edges, int hosts) {
  std::vector<std::vector<TreeEdge>> lists(hosts);
  for (const TreeEdge& edge : edges) {
    lists[edge.from].push_back(edge);
    if (edge.to != edge.from) lists[edge.to].push_back(edge);
  }
  return lists;
}

/// Fills in all but the downward edges, and returns the upward ones.
template <class Join>
std::vector<TreeEdge> climb(TreePattern& pattern, const std::vector<TreeNode>& nodes,
                            const Hosts& hosts, const Join& join) {
  std::vector<TreeEdge> edges;
  std::vector<OwnedNode> owned;
  for (const TreeNode& node : nodes) {
    std::vector<int> owners{node.host};
    if (!node.is_leaf())
      owners = join(owned[node.left], owned[node.right], node.height * steps_per_height, edges);
    owned.push_back({static_cast<int>(owned.size()), std::move(owners)});
  }
  std::ranges::stable_sort(edges, {}, &TreeEdge::step);
  pattern.owners = owned.back().owners;
  pattern.upward = by_host(edges, hosts.count());
  for (const std::vector<TreeEdge>& own : pattern.upward) {
    double moved = 0;
    double kept = 0;
    for (const TreeEdge& edge : own)
      (edge.from == edge.to ? kept : moved) += 1.0 / edge.slice.parts;
    pattern.most_edges = std::max(pattern.most_edges, own.size());
    pattern.most_moved = std::max(pattern.most_moved, moved);
    pattern.most_kept = std::max(pattern.most_kept, kept);
  }
  return edges;
}

/// The slices that one host has, numbered like the nodes of a binary heap.
class SliceSet {
 public:
  /// False if it had all of the slice already.
  bool add(TreeSlice slice) {
    int index = slice.parts + slice.position;
    for (int above = index; above != 0; above /= 2) {
      if (indices_.contains(above)) return false;
    }
    while (indices_.contains(index ^ 1)) index /= 2;
    indices_.insert(index);
    return true;
  }

 private:
  std::set<int> indices_;
};

/// The results go back the way that the values came, to each host once.
std::vector<TreeEdge> retrace(const std::vector<TreeEdge>& upward, const std::vector<int>& owners,
                              int hosts) {
  std::vector<SliceSet> known(hosts);
  for (int position = 0; position < std::ssize(owners); ++position)
    known[owners[position]].add({position, static_cast<int>(owners.size())});
  std::vector<TreeEdge> edges;
  for (auto edge = upward.rbegin(); edge != upward.rend(); ++edge) {
    if (edge->from != edge->to && known[edge->from].add(edge->slice))
      edges.push_back({-edge->step, edge->node, edge->to, edge->from, edge->slice});
  }
  return edges;
}

/// In each step, every host that has the result gives it to one that lacks it.
std::vector<TreeEdge> spread(std::vector<int> order, int root, int hosts) {
  const auto owners = static_cast<int>(order.size());
  const std::set<int> served(order.begin(), order.end());
  for (int host = 0; host < hosts; ++host) {
    if (!served.contains(host)) order.push_back(host);
  }
  std::vector<TreeEdge> edges;
  for (int senders = owners; senders < hosts; senders *= 2) {
    for (int sender = 0; sender < std::min(senders, hosts - senders); ++sender)
      edges.push_back({senders, root, order[sender], order[senders + sender], {}});
  }
  return edges;
}

}  // namespace

HostTree::HostTree(const Hosts& hosts, const Dealing* dealing) : first_operands(hosts.count(), -1) {
  std::vector<int> homes;
  std::vector<int> contributors;
  const auto add = [&](int rank, int operands) {
    const int host = hosts.of(rank);
    if (first_operands[host] < 0) {
      first_operands[host] = static_cast<int>(homes.size());
      contributors.push_back(host);
    }
    homes.insert(homes.end(), operands, host);
  };
  if (dealing != nullptr) {
    for (const Subtree& subtree : dealing->subtrees()) add(subtree.rank, subtree.parts);
  } else {
    for (int rank = 0; rank < hosts.ranks(); ++rank) add(rank, 1);
  }
  add_nodes(nodes, homes, 0, static_cast<int>(homes.size()));

  const std::vector<TreeEdge> upward = climb(halving, nodes, hosts, join_by_halving);
  std::vector<TreeEdge> downward = retrace(upward, halving.owners, hosts.count());
  std::ranges::copy(spread(contributors, root(), hosts.count()), std::back_inserter(downward));
  halving.downward = by_host(downward, hosts.count());
  climb(doubling, nodes, hosts, join_by_doubling);
  doubling.downward = by_host(spread(doubling.owners, root(), hosts.count()), hosts.count());
}

}  // namespace allfold::plan

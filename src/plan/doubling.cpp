// The all-reduce with the fewest steps. A subtree on one host is reduced by its first rank. Above
// that, the ranks that hold two siblings' values swap them in pairs, and both get the parent's.
// Those without a partner drop out, and are sent the result at the end.
#include <algorithm>

#include "plan/subtree.hpp"

namespace allfold::plan {
namespace {

std::vector<int> holders_of(const Hosts& hosts, Subtree node) {
  if (hosts.together(node.first, node.ranks)) return {node.first};
  std::vector<int> left = holders_of(hosts, node.left());
  const std::vector<int> right = holders_of(hosts, node.right());
  const auto pairs = static_cast<std::ptrdiff_t>(std::min(left.size(), right.size()));
  left.resize(pairs);
  left.insert(left.end(), right.begin(), right.begin() + pairs);
  return left;
}

/// The holders of one sibling, of which the first `paired` have partners.
struct Side {
  std::vector<int> holders;
  std::size_t paired;
  std::size_t own;
};

void pass_on_to_dropouts(Drafter& drafter, const Side& side, Place result, std::size_t count) {
  for (std::size_t served = side.paired; served < side.holders.size(); served *= 2) {
    drafter.next_step();
    if (side.own < served && side.own + served < side.holders.size()) {
      drafter.send(side.holders[side.own + served], result, count);
    } else if (side.own >= served && side.own < 2 * served) {
      drafter.receive(side.holders[side.own - served], result, count);
    }
  }
}

Place reduce_on_host(Drafter& drafter, Subtree unit, Place leaf, std::size_t count) {
  if (unit.ranks == 1) return leaf;
  std::vector<Place> operands{leaf};
  for (int index = 1; index < unit.ranks; ++index) {
    operands.push_back(drafter.scratch(count, leaf.partial));
    drafter.receive(unit.first + index, operands.back(), count);
  }
  const Place value = drafter.scratch(count, true);
  drafter.fold(operands, value, count);
  return value;
}

void double_up(Drafter& drafter, Place leaf, Place result, std::size_t count) {
  const std::vector<Subtree> path = path_to_root(drafter);
  const Subtree unit = path.front();
  drafter.next_step();
  if (drafter.rank != unit.first) {
    drafter.send(unit.first, leaf, count);
    drafter.next_step();
    return drafter.receive(unit.first, result, count);
  }

  Place value = reduce_on_host(drafter, unit, leaf, count);
  std::vector<Side> sides;
  for (std::size_t level = 1; level < path.size(); ++level) {
    const bool on_left = path[level].left().holds(drafter.rank);
    const Subtree sibling = on_left ? path[level].right() : path[level].left();
    const std::vector<int> ours = holders_of(drafter.hosts, path[level - 1]);
    const std::vector<int> partners = holders_of(drafter.hosts, sibling);
    const std::size_t own = std::ranges::find(ours, drafter.rank) - ours.begin();
    sides.push_back({ours, partners.size(), own});
    if (own >= partners.size()) break;

    const Place theirs = drafter.scratch(count, is_partial(drafter, sibling));
    drafter.send(partners[own], value, count);
    drafter.receive(partners[own], theirs, count);
    const Place parent = level + 1 == path.size() ? result : drafter.scratch(count, true);
    drafter.fold({on_left ? value : theirs, on_left ? theirs : value}, parent, count);
    value = parent;
  }

  for (; !sides.empty(); sides.pop_back())
    pass_on_to_dropouts(drafter, sides.back(), result, count);
  drafter.next_step();
  for (int index = 1; index < unit.ranks; ++index) drafter.send(unit.first + index, result, count);
}

}  // namespace

void draft_doubling(Drafter& drafter) {
  const std::size_t count = drafter.share(drafter.call.count);
  const Place leaf = make_leaf(drafter, drafter.readable(drafter.input(), count), count);
  const Place result = drafter.writable(drafter.output(), count);
  double_up(drafter, leaf, result, count);
  drafter.copy(result, drafter.output(), count);
}

void draft_barrier(Drafter& drafter) { double_up(drafter, {}, {}, 0); }

}  // namespace allfold::plan

// The all-reduce with the fewest steps. A subtree on one host is reduced by its first rank. Above
// that, the ranks that hold two siblings' values swap them in pairs, and both get the parent's.
// Those without a partner drop out, and are sent the result at the end.
#include <algorithm>

#include "plan/schedule_builder.hpp"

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
struct SiblingHolders {
  std::vector<int> holders;
  std::size_t paired;
  std::size_t own;
};

void pass_on_to_dropouts(ScheduleBuilder& builder, const SiblingHolders& side, BufferRef result,
                         std::size_t count) {
  for (std::size_t served = side.paired; served < side.holders.size(); served *= 2) {
    builder.next_step();
    if (side.own < served && side.own + served < side.holders.size()) {
      builder.send(side.holders[side.own + served], result, count);
    } else if (side.own >= served && side.own < 2 * served) {
      builder.receive(side.holders[side.own - served], result, count);
    }
  }
}

BufferRef reduce_on_host(ScheduleBuilder& builder, Subtree unit, BufferRef leaf,
                         std::size_t count) {
  if (unit.ranks == 1) return leaf;
  std::vector<BufferRef> operands{leaf};
  for (int index = 1; index < unit.ranks; ++index) {
    operands.push_back(builder.scratch(count, leaf.partial));
    builder.receive(unit.first + index, operands.back(), count);
  }
  const BufferRef value = builder.scratch(count, true);
  builder.fold(operands, value, count);
  return value;
}

void double_up(ScheduleBuilder& builder, BufferRef leaf, BufferRef result, std::size_t count) {
  const std::vector<Subtree> path = path_to_root(builder);
  const Subtree unit = path.front();
  builder.next_step();
  if (builder.rank != unit.first) {
    builder.send(unit.first, leaf, count);
    builder.next_step();
    return builder.receive(unit.first, result, count);
  }

  BufferRef value = reduce_on_host(builder, unit, leaf, count);
  std::vector<SiblingHolders> sides;
  for (std::size_t level = 1; level < path.size(); ++level) {
    const bool on_left = path[level].left().holds(builder.rank);
    const Subtree sibling = on_left ? path[level].right() : path[level].left();
    const std::vector<int> ours = holders_of(builder.hosts, path[level - 1]);
    const std::vector<int> partners = holders_of(builder.hosts, sibling);
    const std::size_t own = std::ranges::find(ours, builder.rank) - ours.begin();
    sides.push_back({ours, partners.size(), own});
    if (own >= partners.size()) break;

    const BufferRef theirs = builder.scratch(count, is_partial(builder, sibling));
    builder.send(partners[own], value, count);
    builder.receive(partners[own], theirs, count);
    const BufferRef parent = level + 1 == path.size() ? result : builder.scratch(count, true);
    builder.fold({on_left ? value : theirs, on_left ? theirs : value}, parent, count);
    value = parent;
  }

  for (; !sides.empty(); sides.pop_back())
    pass_on_to_dropouts(builder, sides.back(), result, count);
  builder.next_step();
  for (int index = 1; index < unit.ranks; ++index) builder.send(unit.first + index, result, count);
}

}  // namespace

void schedule_doubling(ScheduleBuilder& builder) {
  const std::size_t count = builder.share(builder.call.count);
  const BufferRef leaf = make_leaf(builder, builder.readable(builder.input(), count), count);
  const BufferRef result = builder.writable(builder.output(), count);
  double_up(builder, leaf, result, count);
  builder.copy(result, builder.output(), count);
}

void schedule_barrier(ScheduleBuilder& builder) { double_up(builder, {}, {}, 0); }

}  // namespace allfold::plan

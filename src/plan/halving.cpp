// The reductions that send the least. A subtree's value is spread in slices over its owners: its
// first ranks, a power of two of them. Siblings of equal size halve their slices in pairs, the
// nearest first. A smaller right sibling scatters its value over the left one's owners. The
// results travel the same ways backwards.
#include <algorithm>
#include <numeric>

#include "plan/schedule_builder.hpp"

namespace allfold::plan {
namespace {

/// The most ranks that one scatters to in a step.
constexpr int fan_out = 8;

int owners_of(Subtree node) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(node.ranks)));
}

/// `index` with its bits below `limit`, a power of two, in reverse order.
std::size_t mirrored(int index, int limit) {
  std::size_t result = 0;
  for (int bit = 1; bit < limit; bit *= 2) result = 2 * result + ((index & bit) != 0 ? 1 : 0);
  return result;
}

/// A slice of a subtree's value, in this rank's memory.
struct HeldSlice {
  [[nodiscard]] BufferRef at(Extent part) const { return place.after(part.offset - slice.offset); }

  BufferRef place;
  Extent slice;
};

class Halving {
 public:
  /// Leaves each owner of the root with its slice of `result`.
  Halving(ScheduleBuilder& builder, BufferRef input, BufferRef result, std::size_t count)
      : builder_(builder),
        rank_(builder.rank),
        count_(count),
        result_(result),
        value_{make_leaf(builder, input, count), {0, count}} {
    const std::vector<Subtree> path = path_to_root(builder);
    if (path[0].ranks > 1) reduce_on_host(path[0]);
    for (std::size_t level = 1; level < path.size() && owns(path[level - 1]); ++level) {
      if (owners_of(path[level]) == path[level].ranks) {
        halve(path[level]);
      } else {
        absorb(path[level]);
      }
    }
  }

  /// That of the owner at `index` among `owners`. It lies within the slice of any fewer owners at
  /// `index` modulo their number.
  [[nodiscard]] Extent slice(int index, int owners) const {
    const std::size_t position = mirrored(index, owners);
    const std::size_t start = count_ * position / owners;
    return {start, count_ * (position + 1) / owners - start};
  }

  /// Sends the results back wherever values came from that `wanted` accepts.
  template <class Predicate>
  void retrace(Predicate wanted) {
    for (; !hops_.empty(); hops_.pop_back()) {
      builder_.next_step();
      for (const Hop& hop : hops_.back()) {
        if (wanted(hop.carried))
          builder_.transfer(
              {hop.peer, !hop.sent, result_.after(hop.slice.offset), hop.slice.count});
      }
    }
  }

 private:
  struct Hop {
    int peer;
    bool sent;
    Extent slice;
    Subtree carried;
  };

  [[nodiscard]] bool owns(Subtree node) const { return rank_ - node.first < owners_of(node); }

  void next_step() {
    builder_.next_step();
    hops_.emplace_back();
  }

  void send(int peer, const HeldSlice& from, Extent part, Subtree carried) {
    builder_.send(peer, from.at(part), part.count);
    hops_.back().push_back({peer, true, part, carried});
  }

  HeldSlice receive(int peer, Extent part, Subtree carried) {
    const BufferRef place = builder_.scratch(part.count, is_partial(builder_, carried));
    builder_.receive(peer, place, part.count);
    hops_.back().push_back({peer, false, part, carried});
    return {place, part};
  }

  void fold(Subtree node, std::vector<BufferRef> operands, Extent part) {
    const bool is_root = node.ranks == builder_.hosts.ranks();
    value_ = {is_root ? result_.after(part.offset) : builder_.scratch(part.count, true), part};
    builder_.fold(std::move(operands), value_.place, part.count);
  }

  void reduce_on_host(Subtree node) {
    next_step();
    const int owners = owners_of(node);
    for (int index = 0; index < owners; ++index) {
      if (node.first + index != rank_)
        send(node.first + index, value_, slice(index, owners), {rank_, 1});
    }
    if (!owns(node)) return;
    const Extent own = slice(rank_ - node.first, owners);
    std::vector<BufferRef> operands;
    for (int peer = node.first; node.holds(peer); ++peer)
      operands.push_back(peer == rank_ ? value_.at(own) : receive(peer, own, {peer, 1}).place);
    fold(node, operands, own);
  }

  void halve(Subtree node) {
    next_step();
    const int index = rank_ - node.first;
    const int partner = index ^ node.ranks / 2;
    const bool on_left = index < partner;
    const Extent own = slice(index, node.ranks);
    send(node.first + partner, value_, slice(partner, node.ranks),
         on_left ? node.left() : node.right());
    const BufferRef theirs =
        receive(node.first + partner, own, on_left ? node.right() : node.left()).place;
    fold(node, {on_left ? value_.at(own) : theirs, on_left ? theirs : value_.at(own)}, own);
  }

  void absorb(Subtree node) {
    const Subtree left = node.left();
    const Subtree right = node.right();
    const bool on_left = left.holds(rank_);
    const int index = rank_ - (on_left ? left.first : right.first);
    HeldSlice theirs = value_;
    // The right sibling's owners send first, then those of the left one that have been reached.
    for (int senders = owners_of(right), from = right.first; senders < left.ranks;
         senders *= fan_out, from = left.first) {
      next_step();
      const int receivers = std::min(senders * fan_out, left.ranks);
      if (rank_ >= from && rank_ < from + senders) {
        for (int to = index; to < receivers; to += senders) {
          if (left.first + to != rank_) send(left.first + to, theirs, slice(to, receivers), right);
        }
      } else if (on_left && index < receivers) {
        theirs = receive(from + index % senders, slice(index, receivers), right);
      }
    }
    if (on_left) fold(node, {value_.place, theirs.at(value_.slice)}, value_.slice);
  }

  ScheduleBuilder& builder_;
  int rank_;
  std::size_t count_;
  BufferRef result_;
  HeldSlice value_;
  /// By step.
  std::vector<std::vector<Hop>> hops_;
};

Extent overlap(Extent a, Extent b) {
  const std::size_t start = std::max(a.offset, b.offset);
  const std::size_t end = std::min(a.offset + a.count, b.offset + b.count);
  return {start, end - std::min(start, end)};
}

}  // namespace

void schedule_halving(ScheduleBuilder& builder) {
  const Call& call = builder.call;
  const bool to_all = is_among_all(call.kind);
  const bool has_output = to_all || builder.rank == call.root;
  const std::size_t count = builder.share(call.count);
  const BufferRef result =
      has_output ? builder.writable(builder.output(), count) : builder.scratch(count);
  Halving halving(builder, builder.readable(builder.input(), count), result, count);
  halving.retrace([&](Subtree source) { return to_all || source.holds(call.root); });
  if (has_output) builder.copy(result, builder.output(), count);
}

void schedule_reduce_scatter(ScheduleBuilder& builder) {
  const int ranks = builder.hosts.ranks();
  const int rank = builder.rank;
  // In this order, equal pieces of a power of two of ranks are their ranks' own slices.
  std::vector<Extent> pieces(ranks);
  std::size_t count = 0;
  const int limit = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ranks)));
  for (int position = 0; position < limit; ++position) {
    const int piece = static_cast<int>(mirrored(position, limit));
    if (piece >= ranks) continue;
    pieces[piece] = {count, builder.share(builder.call.input_piece(piece).count)};
    count += pieces[piece].count;
  }
  const BufferRef packed = builder.scratch(count);
  for (int piece = 0; piece < ranks; ++piece) {
    builder.copy(builder.input(builder.call.input_piece(piece).offset),
                 packed.after(pieces[piece].offset), pieces[piece].count);
  }

  const BufferRef result = builder.scratch(count);
  const Halving halving(builder, packed, result, count);
  builder.next_step();
  const int owners = owners_of({0, ranks});
  const auto deliver = [&](int owner, int to) {
    const Extent part = overlap(halving.slice(owner, owners), pieces[to]);
    // A rank that gets nothing must still hear that all agree.
    if (owner == to || (part.count == 0 && owner != to - owners)) return;
    builder.transfer(
        {owner == rank ? to : owner, owner == rank, result.after(part.offset), part.count});
  };
  for (int to = 0; to < ranks && rank < owners; ++to) deliver(rank, to);
  for (int owner = 0; owner < owners; ++owner) deliver(owner, rank);
  builder.copy(result.after(pieces[rank].offset), builder.output(), pieces[rank].count);
}

}  // namespace allfold::plan

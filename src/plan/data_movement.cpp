// The collectives across hosts that only move data, and pass it from host to host along the rails.
#include <algorithm>

#include "plan/schedule_builder.hpp"

namespace allfold::plan {
namespace {

/// The hosts in a ring from `first_host`, and one rail's pieces packed in that order. A rail
/// carries the pieces of the ranks whose numbers on their hosts equal its own, modulo the number of
/// rails.
class RailRing {
 public:
  struct Piece {
    int rank;
    Length length;
    /// Among the packed pieces.
    std::size_t offset;
  };

  RailRing(const ScheduleBuilder& builder, int first_host, int rail)
      : builder_(builder), first_host_(first_host) {
    const Call& call = builder.call;
    std::size_t offset = 0;
    for (int position = 0; position < size(); ++position) {
      starts_.push_back(pieces_.size());
      const std::vector<int>& members = builder.hosts.members(host_at(position));
      for (std::size_t index = rail; index < members.size(); index += builder.plan.rails) {
        const Length length = builder.share(call.output_piece(members[index]).count);
        pieces_.push_back({members[index], length, offset});
        offset += length.count;
      }
    }
    starts_.push_back(pieces_.size());
    pieces_.push_back({-1, {}, offset});
  }

  [[nodiscard]] int size() const { return builder_.hosts.count(); }
  [[nodiscard]] int own() const { return (builder_.host - first_host_ + size()) % size(); }
  [[nodiscard]] int peer(int position) const { return builder_.counterpart(host_at(position)); }
  /// In a binomial tree over the positions, how far this host's subtree reaches.
  [[nodiscard]] int span() const { return own() == 0 ? size() : own() & -own(); }

  // These three are about the hosts from `first` up to `last`.
  [[nodiscard]] std::span<const Piece> pieces(int first, int last) const {
    return {&start_of(first), &start_of(last)};
  }
  [[nodiscard]] std::size_t count(int first, int last) const {
    return start_of(last).offset - start_of(first).offset;
  }
  [[nodiscard]] Length length(int first, int last) const {
    return pieces(first, last).size() == 1 ? start_of(first).length
                                           : Length::always(count(first, last));
  }

 private:
  [[nodiscard]] int host_at(int position) const { return (first_host_ + position) % size(); }
  [[nodiscard]] const Piece& start_of(int position) const {
    return pieces_[starts_[std::min(position, size())]];
  }

  const ScheduleBuilder& builder_;
  int first_host_;
  /// One more marks the end.
  std::vector<Piece> pieces_;
  std::vector<std::size_t> starts_;
};

/// A rank that is on no rail gives its piece to the rank that carries it.
void offer_to_rail(ScheduleBuilder& builder) {
  if (!builder.is_on_rail())
    builder.offer(0, 0, builder.share(builder.call.output_piece(builder.rank).count));
}

/// Packs this host's pieces on this rank's rail.
void pack_own_host(ScheduleBuilder& builder, const RailRing& ring, BufferRef packed) {
  const std::size_t start = ring.count(0, ring.own());
  for (const auto& [rank, length, offset] : ring.pieces(ring.own(), ring.own() + 1)) {
    builder.copy(builder.offered(builder.hosts.index_of(rank), 0, 0),
                 builder.after(packed, offset - start), length);
  }
}

void unpack(ScheduleBuilder& builder, const RailRing& ring, BufferRef packed) {
  for (const auto& [rank, length, offset] : ring.pieces(0, ring.size())) {
    builder.copy(builder.after(packed, offset),
                 builder.output(builder.call.output_piece(rank).offset), length);
  }
}

/// Where a rank packs the pieces that its host is to have.
BufferRef room_to_gather(ScheduleBuilder& builder, std::size_t count) {
  return builder.transferable(builder.is_alone() ? BufferRef{} : builder.staging(), count);
}

/// For a rank on a rail, whose ring starts at its own host and has been gathered at `packed`.
void publish(ScheduleBuilder& builder, const RailRing& ring, BufferRef packed) {
  if (builder.is_alone()) return unpack(builder, ring, packed);
  if (packed.buffer == BufferKind::staging) return;
  // On a GPU, the inputs are much nearer than the packed copies of them.
  pack_own_host(builder, ring, builder.staging());
  const std::size_t own = ring.count(0, 1);
  builder.copy(builder.after(packed, own), builder.staging(own), ring.length(1, ring.size()));
}

/// After the hop that has published them.
void collect_from_rails(ScheduleBuilder& builder) {
  for (int rail = 0; rail < builder.plan.rails && !builder.is_alone(); ++rail)
    unpack(builder, RailRing(builder, builder.host, rail), builder.staged(rail));
}

/// A transfer with each child in the binomial tree, of its subtree's pieces. `packed` starts with
/// this host's.
void serve_children(ScheduleBuilder& builder, const RailRing& ring, BufferRef packed, bool sends) {
  const int own = ring.own();
  for (int distance = 1; distance < ring.span() && own + distance < ring.size(); distance *= 2) {
    const int child = own + distance;
    const BufferRef place = builder.after(packed, ring.count(own, child));
    const Length length = ring.length(child, child + distance);
    sends ? builder.send(ring.peer(child), place, length)
          : builder.receive(ring.peer(child), place, length);
  }
}

void gather_on_rail(ScheduleBuilder& builder, const RailRing& ring) {
  const int own = ring.own();
  const int last = own + ring.span();
  const BufferRef packed = own == 0 ? room_to_gather(builder, ring.count(0, last))
                                    : builder.allocate(BufferKind::network, ring.count(own, last));
  pack_own_host(builder, ring, packed);
  if (own + 1 < std::min(last, ring.size())) {
    serve_children(builder, ring, packed, false);
    builder.wait();
  }
  if (own == 0) return publish(builder, ring, packed);
  builder.send(ring.peer(own - ring.span()), packed, ring.length(own, last));
  builder.wait();
}

void scatter_on_rail(ScheduleBuilder& builder, const RailRing& ring) {
  const Call& call = builder.call;
  const int own = ring.own();
  const int last = own + ring.span();
  const BufferRef packed = builder.allocate(BufferKind::network, ring.count(own, last));
  if (own == 0) {
    for (const auto& [rank, length, offset] : ring.pieces(1, last)) {
      builder.copy(builder.offered(builder.hosts.index_of(call.root), call.input_piece(rank).offset,
                                   rank * builder.plan.step),
                   builder.after(packed, offset), length);
    }
  } else {
    builder.receive(ring.peer(own - ring.span()), packed, ring.length(own, last));
    builder.wait();
  }
  serve_children(builder, ring, packed, true);
  builder.start();
  if (own != 0) {
    builder.copy(packed, builder.is_alone() ? builder.output() : builder.staging(),
                 ring.length(own, own + 1));
  }
  builder.wait();
}

/// A binary tree: no rank sends a chunk over the network more than twice.
void broadcast_on_rail(ScheduleBuilder& builder, Extent slice, Length length) {
  const int first = builder.hosts.of(builder.call.root);
  const int hosts = builder.hosts.count();
  const int own = (builder.host - first + hosts) % hosts;
  const auto peer = [&](int position) { return builder.counterpart((first + position) % hosts); };
  const BufferRef destination = builder.is_alone() ? builder.output() : builder.staging();
  const BufferRef source =
      builder.offered(builder.hosts.index_of(builder.call.root), slice.offset, slice.offset);
  const BufferRef data = builder.transferable(own == 0 ? source : destination, slice.count);
  if (own == 0) {
    builder.copy(source, data, length);
  } else {
    builder.receive(peer((own - 1) / 2), data, length);
    builder.wait();
  }
  for (int child = 2 * own + 1; child < std::min(2 * own + 3, hosts); ++child)
    builder.send(peer(child), data, length);
  builder.start();
  if (own != 0) builder.copy(data, destination, length);
}

}  // namespace

// Each step doubles the run of hosts, from its own on, whose pieces a rank has.
void schedule_all_gather(ScheduleBuilder& builder) {
  offer_to_rail(builder);
  if (builder.members() > builder.plan.rails) builder.hop();
  if (builder.is_on_rail()) {
    const RailRing ring(builder, builder.host, builder.index);
    const int hosts = ring.size();
    const BufferRef packed = room_to_gather(builder, ring.count(0, hosts));
    pack_own_host(builder, ring, packed);
    for (int known = 1; known < hosts; known *= 2) {
      builder.send(ring.peer(hosts - known), packed,
                   ring.length(0, std::min(known, hosts - known)));
      builder.receive(ring.peer(known), builder.after(packed, ring.count(0, known)),
                      ring.length(known, 2 * known));
      builder.wait();
    }
    publish(builder, ring, packed);
  }
  builder.hop();
  collect_from_rails(builder);
}

void schedule_gather(ScheduleBuilder& builder) {
  const int root_host = builder.hosts.of(builder.call.root);
  const bool has_barrier = builder.topology.on_gpus;
  offer_to_rail(builder);
  if (has_barrier || builder.members() > builder.plan.rails) builder.hop();
  if (has_barrier) builder.begin_barrier();
  if (builder.is_on_rail()) gather_on_rail(builder, RailRing(builder, root_host, builder.index));
  if (has_barrier) builder.end_barrier();
  if (has_barrier || builder.host == root_host) builder.hop();
  if (builder.rank == builder.call.root) collect_from_rails(builder);
}

void schedule_scatter(ScheduleBuilder& builder) {
  const Call& call = builder.call;
  const int root_host = builder.hosts.of(call.root);
  const int rails = builder.plan.rails;
  const Length length = builder.share(call.count);
  for (int rank = 0; rank < builder.hosts.ranks() && builder.rank == call.root; ++rank) {
    const int index = builder.hosts.index_of(rank);
    const int reader = builder.hosts.of(rank) == root_host ? index : index % rails;
    if (reader != builder.index)
      builder.offer(call.input_piece(rank).offset, rank * builder.plan.step, length);
  }
  builder.hop();
  builder.begin_barrier(root_host);
  if (builder.is_on_rail()) scatter_on_rail(builder, RailRing(builder, root_host, builder.index));
  if (builder.host == root_host) {
    builder.copy(
        builder.offered(builder.hosts.index_of(call.root), call.input_piece(builder.rank).offset,
                        builder.rank * builder.plan.step),
        builder.output(), length);
  }
  builder.end_barrier();
  builder.hop();
  if (builder.host != root_host && !builder.is_alone()) {
    builder.copy(builder.staged(builder.index % rails, builder.index / rails * builder.plan.step),
                 builder.output(), length);
  }
}

void schedule_broadcast(ScheduleBuilder& builder) {
  const Call& call = builder.call;
  const int root_host = builder.hosts.of(call.root);
  const bool is_root = builder.rank == call.root;
  const Length whole = builder.share(call.count);
  const auto slice_of = [&](int rail) {
    return builder.slice(builder.plan.step, rail, builder.plan.rails);
  };
  if (is_root && !builder.is_alone()) builder.offer(0, 0, whole);
  builder.hop();
  builder.begin_barrier(root_host);
  if (builder.is_on_rail()) {
    const Extent slice = slice_of(builder.index);
    broadcast_on_rail(builder, slice, ScheduleBuilder::part(whole, slice));
  }
  if (builder.host == root_host && !(is_root && call.in_place))
    builder.copy(builder.offered(builder.hosts.index_of(call.root), 0, 0), builder.output(), whole);
  builder.end_barrier();
  builder.hop();
  if (builder.host == root_host || builder.is_alone()) return;
  for (int rail = 0; rail < builder.plan.rails; ++rail) {
    const Extent slice = slice_of(rail);
    builder.copy(builder.staged(rail), builder.output(slice.offset),
                 ScheduleBuilder::part(whole, slice));
  }
}

}  // namespace allfold::plan

// The calls across hosts that only move data. Except in the direct schedule, one rank leads each
// host, and only the leaders use the network.
#include <algorithm>

#include "core/route.hpp"
#include "plan/schedule_builder.hpp"

namespace allfold::plan {
namespace {

/// The hosts in a ring from `first_rank`'s, which leads its own, and their ranks' pieces packed
/// in that order.
class HostRing {
 public:
  HostRing(const ScheduleBuilder& builder, int first_rank)
      : builder_(builder), first_rank_(first_rank) {}

  [[nodiscard]] int size() const { return builder_.hosts.count(); }
  [[nodiscard]] int own() const {
    return (builder_.hosts.of(builder_.rank) - builder_.hosts.of(first_rank_) + size()) % size();
  }
  [[nodiscard]] const std::vector<int>& members(int position) const {
    return builder_.hosts.members((builder_.hosts.of(first_rank_) + position) % size());
  }
  [[nodiscard]] int leader(int position) const {
    return position == 0 ? first_rank_ : members(position).front();
  }
  [[nodiscard]] bool leads() const { return leader(own()) == builder_.rank; }

  [[nodiscard]] std::size_t count_of(int rank) const {
    return builder_.share(builder_.call.output_piece(rank).count);
  }

  /// Calls `visit(rank, place)` for the pieces of the hosts from `first` up to `last`.
  template <class Visit>
  void for_each_piece(int first, int last, BufferRef place, Visit visit) const {
    for (int position = first; position < std::min(last, size()); ++position) {
      for (const int rank : members(position)) {
        visit(rank, place);
        place = place.after(count_of(rank));
      }
    }
  }

  [[nodiscard]] std::size_t count_between(int first, int last) const {
    std::size_t count = 0;
    for_each_piece(first, last, {}, [&](int rank, BufferRef) { count += count_of(rank); });
    return count;
  }

  /// In a binomial tree over the positions, how far this host's subtree reaches.
  [[nodiscard]] int span() const { return own() == 0 ? size() : own() & -own(); }

 private:
  const ScheduleBuilder& builder_;
  int first_rank_;
};

/// On a leader: the pieces of its own host.
void collect_from_host(ScheduleBuilder& builder, const HostRing& ring, BufferRef packed) {
  const int own = ring.own();
  ring.for_each_piece(own, own + 1, packed, [&](int rank, BufferRef place) {
    if (rank == builder.rank) builder.copy(builder.input(), place, ring.count_of(rank));
  });
  ring.for_each_piece(own, own + 1, packed, [&](int rank, BufferRef place) {
    if (rank != builder.rank) builder.receive(rank, place, ring.count_of(rank));
  });
}

void send_to_leader(ScheduleBuilder& builder, const HostRing& ring) {
  const std::size_t count = ring.count_of(builder.rank);
  builder.send(ring.leader(ring.own()), builder.readable(builder.input(), count), count);
}

void receive_output(ScheduleBuilder& builder, int from, std::size_t count) {
  const BufferRef place = builder.writable(builder.output(), count);
  builder.receive(from, place, count);
  builder.copy(place, builder.output(), count);
}

void unpack(ScheduleBuilder& builder, const HostRing& ring, BufferRef packed) {
  ring.for_each_piece(0, ring.size(), packed, [&](int rank, BufferRef place) {
    builder.copy(place, builder.output(builder.call.output_piece(rank).offset),
                 ring.count_of(rank));
  });
}

/// On a leader: a transfer with each child in the binomial tree, of its subtree's pieces.
void serve_children(ScheduleBuilder& builder, const HostRing& ring, BufferRef packed, bool sends) {
  const int own = ring.own();
  for (int distance = 1; distance < ring.span() && own + distance < ring.size(); distance *= 2) {
    const int child = own + distance;
    builder.transfer({ring.leader(child), sends, packed.after(ring.count_between(own, child)),
                      ring.count_between(child, child + distance)});
  }
}

void send_to_host(ScheduleBuilder& builder, const HostRing& ring, BufferRef from,
                  std::size_t count) {
  for (const int rank : ring.members(ring.own())) {
    if (rank != builder.rank) builder.send(rank, from, count);
  }
}

}  // namespace

// Each step doubles the run of hosts, from its own on, whose pieces a leader has.
void schedule_all_gather(ScheduleBuilder& builder) {
  const HostRing ring(builder, builder.hosts.members(builder.hosts.of(builder.rank)).front());
  const int hosts = ring.size();
  const std::size_t count = ring.count_between(0, hosts);
  const BufferRef packed = builder.scratch(count);
  if (ring.leads()) {
    collect_from_host(builder, ring, packed);
    for (int known = 1; known < hosts; known *= 2) {
      builder.next_step();
      builder.send(ring.leader(hosts - known), packed,
                   ring.count_between(0, std::min(known, hosts - known)));
      builder.receive(ring.leader(known), packed.after(ring.count_between(0, known)),
                      ring.count_between(known, 2 * known));
    }
    builder.next_step();
    send_to_host(builder, ring, packed, count);
  } else {
    send_to_leader(builder, ring);
    builder.receive(ring.leader(0), packed, count);
  }
  unpack(builder, ring, packed);
}

void schedule_gather(ScheduleBuilder& builder) {
  const HostRing ring(builder, builder.call.root);
  if (!ring.leads()) return send_to_leader(builder, ring);
  const int own = ring.own();
  const std::size_t count = ring.count_between(own, own + ring.span());
  const BufferRef packed = builder.scratch(count);
  collect_from_host(builder, ring, packed);
  serve_children(builder, ring, packed, false);
  builder.next_step();
  if (own == 0) return unpack(builder, ring, packed);
  builder.send(ring.leader(own - ring.span()), packed, count);
}

void schedule_scatter(ScheduleBuilder& builder) {
  const HostRing ring(builder, builder.call.root);
  const int own = ring.own();
  const std::size_t each = builder.share(builder.call.count);
  if (!ring.leads()) return receive_output(builder, ring.leader(own), each);
  const std::size_t count = ring.count_between(own, own + ring.span());
  const BufferRef packed = builder.scratch(count);
  if (own == 0) {
    ring.for_each_piece(0, ring.size(), packed, [&](int rank, BufferRef place) {
      builder.copy(builder.input(builder.call.input_piece(rank).offset), place, each);
    });
  } else {
    builder.receive(ring.leader(own - ring.span()), packed, count);
  }
  builder.next_step();
  serve_children(builder, ring, packed, true);
  BufferRef mine;
  ring.for_each_piece(own, own + 1, packed, [&](int rank, BufferRef place) {
    if (rank == builder.rank) {
      mine = place;
    } else {
      builder.send(rank, place, each);
    }
  });
  builder.copy(mine, builder.output(), each);
}

// A binary tree: no leader sends a chunk over the network more than twice.
void schedule_broadcast(ScheduleBuilder& builder) {
  const HostRing ring(builder, builder.call.root);
  const int own = ring.own();
  const std::size_t count = builder.share(builder.call.count);
  if (!ring.leads()) return receive_output(builder, ring.leader(own), count);
  const BufferRef data = own == 0 ? builder.readable(builder.input(), count)
                                  : builder.writable(builder.output(), count);
  if (own != 0) builder.receive(ring.leader((own - 1) / 2), data, count);
  builder.next_step();
  for (int child = 2 * own + 1; child < std::min(2 * own + 3, ring.size()); ++child)
    builder.send(ring.leader(child), data, count);
  send_to_host(builder, ring, data, count);
  if (own != 0 || !builder.call.in_place) builder.copy(data, builder.output(), count);
}

// Every rank sends straight to its peers, in one step. That serves any route that only copies.
void schedule_direct(ScheduleBuilder& builder) {
  const Call& call = builder.call;
  const int ranks = builder.hosts.ranks();
  const Route route(call, builder.rank, ranks);
  if (route.sends_to(builder.rank)) {
    const Extent own = route.piece_to(builder.rank);
    builder.copy(builder.input(own.offset), builder.output(route.piece_from(builder.rank).offset),
                 builder.share(own.count));
  }

  std::vector<PeerTransfer> transfers;
  std::vector<LocalCopy> deliveries;
  const auto add = [&](int peer, bool sends, Extent piece) {
    const std::size_t count = builder.share(piece.count);
    if (count == 0 && builder.chunk > 0) return;
    BufferRef place =
        sends ? builder.input(piece.offset) : builder.writable(builder.output(piece.offset), count);
    if (sends && (call.in_place || builder.staged)) place = builder.stage(place, count);
    if (!sends) deliveries.push_back({place, builder.output(piece.offset), count});
    transfers.push_back({peer, sends, place, count, piece.count});
  };
  for (int distance = 1; distance < ranks; ++distance) {
    const int to = (builder.rank + distance) % ranks;
    const int from = (builder.rank + ranks - distance) % ranks;
    if (route.sends_to(to)) add(to, true, route.piece_to(to));
    if (route.receives_from(from)) add(from, false, route.piece_from(from));
  }
  for (const PeerTransfer& transfer : transfers) builder.transfer(transfer);
  for (const auto& [from, to, count] : deliveries) builder.copy(from, to, count);
}

void schedule_message(ScheduleBuilder& builder) {
  const int peer = builder.call.peer;
  const std::size_t count = builder.share(builder.call.count);
  if (builder.call.kind == CallKind::recv) return receive_output(builder, peer, count);
  builder.send(peer, builder.readable(builder.input(), count), count);
}

}  // namespace allfold::plan

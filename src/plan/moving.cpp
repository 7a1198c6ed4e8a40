// The calls across hosts that only move data. But for all-to-all, one rank leads each host, and
// only the leaders use the network.
#include <algorithm>

#include "plan/drafter.hpp"

namespace allfold::plan {
namespace {

/// The hosts in a circle from `first_rank`'s, which leads its own, and their ranks' pieces packed
/// in that order.
class Circle {
 public:
  Circle(const Drafter& drafter, int first_rank) : drafter_(drafter), first_rank_(first_rank) {}

  [[nodiscard]] int size() const { return drafter_.hosts.count(); }
  [[nodiscard]] int own() const {
    return (drafter_.hosts.of(drafter_.rank) - drafter_.hosts.of(first_rank_) + size()) % size();
  }
  [[nodiscard]] const std::vector<int>& members(int position) const {
    return drafter_.hosts.members((drafter_.hosts.of(first_rank_) + position) % size());
  }
  [[nodiscard]] int leader(int position) const {
    return position == 0 ? first_rank_ : members(position).front();
  }
  [[nodiscard]] bool leads() const { return leader(own()) == drafter_.rank; }

  [[nodiscard]] std::size_t count_of(int rank) const {
    return drafter_.share(drafter_.call.output_piece(rank).count);
  }

  /// Calls `visit(rank, place)` for the pieces of the hosts from `first` up to `last`.
  template <class Visit>
  void for_each_piece(int first, int last, Place place, Visit visit) const {
    for (int position = first; position < std::min(last, size()); ++position) {
      for (const int rank : members(position)) {
        visit(rank, place);
        place = place.after(count_of(rank));
      }
    }
  }

  [[nodiscard]] std::size_t count_between(int first, int last) const {
    std::size_t count = 0;
    for_each_piece(first, last, {}, [&](int rank, Place) { count += count_of(rank); });
    return count;
  }

  /// In a binomial tree over the positions, how far this host's subtree reaches.
  [[nodiscard]] int span() const { return own() == 0 ? size() : own() & -own(); }

 private:
  const Drafter& drafter_;
  int first_rank_;
};

/// On a leader: the pieces of its own host.
void collect_from_host(Drafter& drafter, const Circle& circle, Place packed) {
  const int own = circle.own();
  circle.for_each_piece(own, own + 1, packed, [&](int rank, Place place) {
    if (rank == drafter.rank) drafter.copy(drafter.input(), place, circle.count_of(rank));
  });
  circle.for_each_piece(own, own + 1, packed, [&](int rank, Place place) {
    if (rank != drafter.rank) drafter.receive(rank, place, circle.count_of(rank));
  });
}

void send_to_leader(Drafter& drafter, const Circle& circle) {
  const std::size_t count = circle.count_of(drafter.rank);
  drafter.send(circle.leader(circle.own()), drafter.readable(drafter.input(), count), count);
}

void receive_output(Drafter& drafter, int from, std::size_t count) {
  const Place place = drafter.writable(drafter.output(), count);
  drafter.receive(from, place, count);
  drafter.copy(place, drafter.output(), count);
}

void unpack(Drafter& drafter, const Circle& circle, Place packed) {
  circle.for_each_piece(0, circle.size(), packed, [&](int rank, Place place) {
    drafter.copy(place, drafter.output(drafter.call.output_piece(rank).offset),
                 circle.count_of(rank));
  });
}

/// On a leader: a transfer with each child in the binomial tree, of its subtree's pieces.
void serve_children(Drafter& drafter, const Circle& circle, Place packed, bool sends) {
  const int own = circle.own();
  for (int distance = 1; distance < circle.span() && own + distance < circle.size();
       distance *= 2) {
    const int child = own + distance;
    drafter.transfer({circle.leader(child), sends, packed.after(circle.count_between(own, child)),
                      circle.count_between(child, child + distance)});
  }
}

void send_to_host(Drafter& drafter, const Circle& circle, Place from, std::size_t count) {
  for (const int rank : circle.members(circle.own())) {
    if (rank != drafter.rank) drafter.send(rank, from, count);
  }
}

}  // namespace

// Each step doubles the run of hosts, from its own on, whose pieces a leader has.
void draft_all_gather(Drafter& drafter) {
  const Circle circle(drafter, drafter.hosts.members(drafter.hosts.of(drafter.rank)).front());
  const int hosts = circle.size();
  const std::size_t count = circle.count_between(0, hosts);
  const Place packed = drafter.scratch(count);
  if (circle.leads()) {
    collect_from_host(drafter, circle, packed);
    for (int known = 1; known < hosts; known *= 2) {
      drafter.next_step();
      drafter.send(circle.leader(hosts - known), packed,
                   circle.count_between(0, std::min(known, hosts - known)));
      drafter.receive(circle.leader(known), packed.after(circle.count_between(0, known)),
                      circle.count_between(known, 2 * known));
    }
    drafter.next_step();
    send_to_host(drafter, circle, packed, count);
  } else {
    send_to_leader(drafter, circle);
    drafter.receive(circle.leader(0), packed, count);
  }
  unpack(drafter, circle, packed);
}

void draft_gather(Drafter& drafter) {
  const Circle circle(drafter, drafter.call.root);
  if (!circle.leads()) return send_to_leader(drafter, circle);
  const int own = circle.own();
  const std::size_t count = circle.count_between(own, own + circle.span());
  const Place packed = drafter.scratch(count);
  collect_from_host(drafter, circle, packed);
  serve_children(drafter, circle, packed, false);
  drafter.next_step();
  if (own == 0) return unpack(drafter, circle, packed);
  drafter.send(circle.leader(own - circle.span()), packed, count);
}

void draft_scatter(Drafter& drafter) {
  const Circle circle(drafter, drafter.call.root);
  const int own = circle.own();
  const std::size_t each = drafter.share(drafter.call.count);
  if (!circle.leads()) return receive_output(drafter, circle.leader(own), each);
  const std::size_t count = circle.count_between(own, own + circle.span());
  const Place packed = drafter.scratch(count);
  if (own == 0) {
    circle.for_each_piece(0, circle.size(), packed, [&](int rank, Place place) {
      drafter.copy(drafter.input(drafter.call.input_piece(rank).offset), place, each);
    });
  } else {
    drafter.receive(circle.leader(own - circle.span()), packed, count);
  }
  drafter.next_step();
  serve_children(drafter, circle, packed, true);
  Place mine;
  circle.for_each_piece(own, own + 1, packed, [&](int rank, Place place) {
    if (rank == drafter.rank) {
      mine = place;
    } else {
      drafter.send(rank, place, each);
    }
  });
  drafter.copy(mine, drafter.output(), each);
}

// A binary tree: no leader sends a chunk over the network more than twice.
void draft_broadcast(Drafter& drafter) {
  const Circle circle(drafter, drafter.call.root);
  const int own = circle.own();
  const std::size_t count = drafter.share(drafter.call.count);
  if (!circle.leads()) return receive_output(drafter, circle.leader(own), count);
  const Place data = own == 0 ? drafter.readable(drafter.input(), count)
                              : drafter.writable(drafter.output(), count);
  if (own != 0) drafter.receive(circle.leader((own - 1) / 2), data, count);
  drafter.next_step();
  for (int child = 2 * own + 1; child < std::min(2 * own + 3, circle.size()); ++child)
    drafter.send(circle.leader(child), data, count);
  send_to_host(drafter, circle, data, count);
  if (own != 0 || !drafter.call.in_place) drafter.copy(data, drafter.output(), count);
}

void draft_all_to_all(Drafter& drafter) {
  const Call& call = drafter.call;
  const int ranks = drafter.hosts.ranks();
  const Extent own = call.input_piece(drafter.rank);
  drafter.copy(drafter.input(own.offset), drafter.output(call.output_piece(drafter.rank).offset),
               drafter.share(own.count));

  std::vector<Transfer> transfers;
  std::vector<Copy> deliveries;
  const auto add = [&](int peer, bool sends, Extent piece) {
    const std::size_t count = drafter.share(piece.count);
    if (count == 0 && drafter.chunk > 0) return;
    Place place =
        sends ? drafter.input(piece.offset) : drafter.writable(drafter.output(piece.offset), count);
    if (sends && (call.in_place || drafter.staged)) place = drafter.stage(place, count);
    if (!sends) deliveries.push_back({place, drafter.output(piece.offset), count});
    transfers.push_back({peer, sends, place, count, piece.count});
  };
  for (int turn = 1; turn < ranks; ++turn) {
    const int to = (drafter.rank + turn) % ranks;
    const int from = (drafter.rank + ranks - turn) % ranks;
    add(to, true, call.input_piece(to));
    add(from, false, call.output_piece(from));
  }
  for (const Transfer& transfer : transfers) drafter.transfer(transfer);
  for (const auto& [from, to, count] : deliveries) drafter.copy(from, to, count);
}

void draft_message(Drafter& drafter) {
  const int peer = drafter.call.peer;
  const std::size_t count = drafter.share(drafter.call.count);
  if (drafter.call.kind == CallKind::recv) return receive_output(drafter, peer, count);
  drafter.send(peer, drafter.readable(drafter.input(), count), count);
}

}  // namespace allfold::plan

// Which bytes go from whom to whom in a call, as one rank sees it. It follows from the call's row
// in the table of collectives, so one algorithm can serve them all. The CPU, the GPU and the direct
// schedule across hosts all take a call's peers from here.
#pragma once

#include <algorithm>

#include "core/call.hpp"

namespace allfold {

/// A run of bytes within a buffer.
struct ByteRange {
  /// The part of this range that `window`, counted from its start, covers.
  [[nodiscard]] constexpr ByteRange clip(ByteRange window) const {
    const std::size_t skipped = std::min(window.offset, bytes);
    return {offset + skipped, std::min(window.bytes, bytes - skipped)};
  }

  std::size_t offset;
  std::size_t bytes;
};

/// Where a rank's input goes, and where its output comes from. Each is one rank, or one of the two
/// constants. A rank can be its own peer.
struct FlowPeers {
  static constexpr int everyone = -1;
  static constexpr int nobody = -2;

  [[nodiscard]] constexpr bool sends_to(int rank) const { return to == everyone || to == rank; }
  [[nodiscard]] constexpr bool receives_from(int rank) const {
    return from == everyone || from == rank;
  }

  int to = nobody;
  int from = nobody;
};

/// What a flow's peers may depend on. `root` and `peer` are the call's.
struct FlowPosition {
  int rank;
  int ranks;
  int root;
  int peer;
};

/// The one definition of each flow.
constexpr FlowPeers peers_of(Flow flow, FlowPosition at) {
  const int all_if_root = at.rank == at.root ? FlowPeers::everyone : FlowPeers::nobody;
  switch (flow) {
    case Flow::among_all: return {.to = FlowPeers::everyone, .from = FlowPeers::everyone};
    case Flow::to_root: return {.to = at.root, .from = all_if_root};
    case Flow::from_root: return {.to = all_if_root, .from = at.root};
    case Flow::to_peer: return {.to = at.peer};
    case Flow::from_peer: return {.from = at.peer};
    case Flow::none: break;
  }
  return {};
}

inline FlowPeers peers_of(const Call& call, int rank, int ranks) {
  const FlowPosition at{rank, ranks, call.root, call.peer};
  // The usual collectives are spared the look-up and the jump, which a short call would notice.
  if (is_among_all(call.kind)) return peers_of(Flow::among_all, at);
  if (is_from_root(call.kind)) return peers_of(Flow::from_root, at);
  if (is_to_root(call.kind)) return peers_of(Flow::to_root, at);
  return peers_of(row_of(call.kind).flow, at);
}

/// Whether both ends of every transfer know of it, data moves at all, and no two senders write the
/// same bytes. It tries a few numbers of ranks.
constexpr bool has_consistent_peers(const CollectiveRow& row) {
  if (!moves_data(row.kind)) return true;
  const bool takes_many = row.has(CollectiveRow::reduces) || row.has(CollectiveRow::gathers);
  bool moves = false;
  for (int ranks = 1; ranks <= 5; ++ranks) {
    const auto peers = [&](int rank) { return peers_of(row.flow, {rank, ranks, ranks / 2, 0}); };
    for (int rank = 0; rank < ranks; ++rank) {
      const FlowPeers own = peers(rank);
      if (std::max(own.to, own.from) >= ranks || std::min(own.to, own.from) < FlowPeers::nobody)
        return false;
      if (own.from == FlowPeers::everyone && !takes_many) return false;
      for (int other = 0; other < ranks; ++other) {
        if (own.sends_to(other) != peers(other).receives_from(rank)) return false;
        moves |= own.sends_to(other);
      }
    }
  }
  return moves;
}

static_assert(std::ranges::all_of(collective_table, has_consistent_peers),
              "peers_of lacks a row's flow, or its senders and receivers do not match");

/// For a collective.
class Route {
 public:
  Route(const Call& call, int rank, int ranks)
      : call_(call),
        rank_(rank),
        ranks_(ranks),
        peers_(peers_of(call, rank, ranks)),
        width_(size_of(call.type)),
        scatters_(allfold::scatters(call.kind)),
        sends_(has_others(peers_, rank)) {}

  [[nodiscard]] bool scatters() const { return scatters_; }
  [[nodiscard]] bool has_root() const {
    return passes<has_flow<Flow::to_root, Flow::from_root>>(call_.kind);
  }

  /// Whether this rank, or the given one, has data for others.
  [[nodiscard]] bool sends() const { return sends_; }
  [[nodiscard]] bool sends(int rank) const {
    return has_others(peers_of(call_, rank, ranks_), rank);
  }
  [[nodiscard]] bool sends_to(int rank) const { return peers_.sends_to(rank); }
  /// Whether the rank's data reaches this rank's output, be it its own.
  [[nodiscard]] bool receives_from(int rank) const { return peers_.receives_from(rank); }

  /// The part of this rank's input that goes to `to`, in elements.
  [[nodiscard]] Extent piece_to(int to) const {
    if (scatters_) return call_.input_piece(to);
    return {0, call_.uneven ? call_.output_piece(rank_).count : call_.count};
  }
  /// The part of this rank's output that depends on `from`, in elements.
  [[nodiscard]] Extent piece_from(int from) const {
    if (gathers(call_.kind)) return call_.output_piece(from);
    return {0, call_.uneven ? call_.input_piece(rank_).count : call_.count};
  }

  /// The same two, in bytes.
  [[nodiscard]] ByteRange outgoing(int to) const { return in_bytes(piece_to(to)); }
  [[nodiscard]] ByteRange incoming(int from) const { return in_bytes(piece_from(from)); }

  [[nodiscard]] ByteRange in_bytes(Extent extent) const {
    return {extent.offset * width_, extent.count * width_};
  }

 private:
  static bool has_others(FlowPeers peers, int rank) {
    return peers.to != FlowPeers::nobody && peers.to != rank;
  }

  const Call& call_;
  int rank_;
  int ranks_;
  FlowPeers peers_;
  std::size_t width_;
  bool scatters_;
  bool sends_;
};

}  // namespace allfold

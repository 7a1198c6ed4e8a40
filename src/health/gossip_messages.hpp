// What the ranks of a communicator that spans hosts tell each other about their state.
// bootstrap/messages.hpp has the encoding.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "bootstrap/messages.hpp"
#include "health/board.hpp"
#include "health/counters.hpp"

namespace allfold::health {

struct RankEnded {
  std::int32_t rank;
  /// A `Presence`.
  std::uint32_t presence;
};

/// A rank's communicator has failed.
struct RankFailed {
  void write(std::vector<std::byte>& out) const {
    put(out, rank);
    bootstrap::put_error(out, error);
  }
  static RankFailed read(ByteReader& in) {
    return {in.get<std::int32_t>(), bootstrap::get_error(in)};
  }

  std::int32_t rank;
  Error error;
};

/// What a rank had finished when it failed or left.
struct FinishedCounts {
  /// Modulo 2^16. There is none for a peer whose count is 0.
  struct SendCount {
    std::uint16_t peer;
    std::uint16_t count;
  };

  void write(std::vector<std::byte>& out) const {
    put(out, rank, collectives);
    put_items(out, sends);
  }
  static FinishedCounts read(ByteReader& in) {
    return {in.get<std::int32_t>(), in.get<std::uint64_t>(),
            in.get_rest<std::vector<SendCount>>(max_ranks)};
  }

  std::int32_t rank;
  std::uint64_t collectives;
  std::vector<SendCount> sends;
};

/// The sender had begun this many collectives when it heard that `rank` had ended.
struct BegunCount {
  std::int64_t rank;
  std::uint64_t collectives;
};

/// One host has found that another does not answer.
struct HostCut {
  std::int32_t finder;
  std::int32_t silent;
};

/// A rank is about to time out, and asks all for a `CallReport`.
struct ReportRequest {
  std::uint64_t nonce;
};

/// A rank's last calls, and whom it waits for.
struct CallReport {
  void write(std::vector<std::byte>& out) const {
    put(out, rank, request, running);
    put_list(out, calls, History::length);
    put_items(out, awaited);
  }
  static CallReport read(ByteReader& in) {
    return {in.get<std::int32_t>(), in.get<std::uint64_t>(), in.get<PostedCall>(),
            in.get_list<std::vector<PostedCall>>(History::length), bootstrap::get_ranks(in)};
  }

  std::int32_t rank;
  /// The nonce of the request that it answers, or 0 if it is for the neighbours alone.
  std::uint64_t request;
  /// As `RankSlot::running`. Its number is 0 if there is none.
  PostedCall running;
  std::vector<PostedCall> calls;
  std::vector<int> awaited;
};

/// What a rank brings to a `split`, as in `SplitBallot`.
struct SplitChoice {
  std::int64_t rank;
  std::uint64_t round;
  std::uint64_t color_and_key;
};

/// Once some rank has found a NaN or an infinity: how far a rank has scanned, and what it found.
struct ScanReport {
  std::int64_t rank;
  std::uint64_t scans;
  NonFiniteValue found;
};

/// What a rank tells a neighbour in the tree of statistics_tree.hpp.
struct StatisticsUpdate {
  /// Of each list. The whole message then takes half of what a link may leave unread.
  static constexpr std::size_t most_arrivals = 96;
  static constexpr std::size_t most_ranks = 24;

  struct RankUpdate {
    std::int64_t rank;
    /// As in `RankCounts`, with the replays included.
    std::uint64_t calls, bytes;
    std::int64_t waited, waited_anywhere;
    WorstLink link;
    Lateness lateness;
  };

  void write(std::vector<std::byte>& out) const {
    put(out, sender, span);
    put_list(out, arrivals.collectives, most_arrivals);
    put_list(out, arrivals.messages, most_arrivals);
    put_items(out, ranks);
  }
  static StatisticsUpdate read(ByteReader& in) {
    return {in.get<std::int32_t>(),
            in.get<RecentSpan>(),
            {in.get_list<decltype(arrivals.collectives)>(most_arrivals),
             in.get_list<decltype(arrivals.messages)>(most_arrivals)},
            in.get_rest<std::vector<RankUpdate>>(most_ranks)};
  }

  std::int32_t sender;
  /// This and the ranks' `lateness` count only if the sender is the parent.
  RecentSpan span;
  /// Only from a child.
  ArrivalReport arrivals;
  std::vector<RankUpdate> ranks;
};

using GossipMessage =
    std::variant<RankEnded, RankFailed, FinishedCounts, BegunCount, HostCut, Vote, ReportRequest,
                 CallReport, SplitChoice, ScanReport, StatisticsUpdate>;

// The rest is what travels on a connection, which carries many links (gossip_connection.hpp).

/// `rank` asks for a link, which it numbers from 1.
struct LinkRequest {
  std::uint64_t link;
  bootstrap::Digest client;
  bootstrap::Digest proof;
  std::uint64_t nonce;
  std::int64_t rank;
};

struct LinkAdmission {
  std::uint64_t link;
  bootstrap::Digest proof;
};

struct LinkData {
  void write(std::vector<std::byte>& out) const {
    put(out, link);
    put_items(out, messages);
  }
  static LinkData read(ByteReader& in) {
    return {in.get<std::uint64_t>(),
            in.get_rest<std::vector<std::byte>>(bootstrap::max_message_bytes)};
  }

  std::uint64_t link;
  /// Each is a `GossipMessage`, after its length in 32 bits.
  std::vector<std::byte> messages;
};

/// It closes a link, or refuses one.
struct LinkEnd {
  std::uint64_t link;
};

/// The other end has read this much more of the other frames. With 0 it is a heartbeat.
struct Acknowledgement {
  std::uint64_t bytes;
};

using GossipFrame = std::variant<bootstrap::Challenge, LinkRequest, LinkAdmission, LinkData,
                                 LinkEnd, Acknowledgement>;

}  // namespace allfold::health

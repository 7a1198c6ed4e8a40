// Tells whether a call can still finish once ranks or connections are lost. Gossip about a rank's
// end travels apart from its data, and may come first.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "bootstrap/connection.hpp"
#include "core/backend.hpp"
#include "health/gossip_messages.hpp"
#include "health/monitor.hpp"
#include "plan/hosts.hpp"
#include "transport/transport.hpp"

namespace allfold::multihost {

/// A call that has made no progress for a while.
struct BlockedCall {
  /// Only its kind, root, peer, number and signature matter.
  const Call& call;
  /// Counts the rank's collectives, and is 0 for a send or a receive.
  std::uint64_t collective;
  Clock::time_point since;
  /// The ranks that it waits for, and whether it is sending to each.
  std::map<int, bool> awaited;
};

/// One thread at a time calls it, and no other uses the connections meanwhile.
class LossTracker {
 public:
  /// `heartbeat` is how long another host may be silent.
  LossTracker(health::Monitor& monitor, const plan::Hosts& hosts, Seconds heartbeat,
              std::vector<const transport::NetworkTransport*> connections)
      : monitor_(monitor),
        hosts_(hosts),
        heartbeat_(heartbeat),
        connections_(std::move(connections)) {}

  /// The calls that have finished. The owner keeps it up to date.
  [[nodiscard]] Position& done() { return done_; }
  /// What the peers need to know of this rank, once it is lost to them.
  [[nodiscard]] health::FinishedCounts finished() const;

  /// Each of these throws if the call needs a rank that is lost, or that a broken connection keeps
  /// it from. A new call might otherwise end without ever waiting.
  void check_new(const Call& call, std::uint64_t collective) const;
  void check_blocked(const BlockedCall& blocked, Clock::time_point now);
  /// Throws if a connection can no longer be accepted.
  void check_listeners() const;
  /// Whether a message that the lost `rank` has sent may still be on its way.
  bool may_yet_deliver(int rank, Clock::time_point now);

 private:
  /// Nothing if the rank has not said, and the other ranks cannot tell.
  [[nodiscard]] std::optional<bool> has_done_its_part(int rank, const Call& call,
                                                      std::uint64_t collective) const;
  void check_ranks(const BlockedCall& blocked, Clock::time_point now);
  void check_connection(const transport::NetworkTransport& connection, const BlockedCall& blocked,
                        Clock::time_point now);
  bool needs(const BlockedCall& blocked, int rank, Clock::time_point now);
  /// Whether nothing more will come from `rank`, which has been awaited since `since`.
  bool has_gone_silent(int rank, bool owes_data, Clock::time_point since, Clock::time_point now);

  /// How long the network may be quiet while data from a dead rank is still on its way.
  [[nodiscard]] Seconds longest_gap(const transport::NetworkTransport& connection, int rank) const;
  [[nodiscard]] bool shares_host(int rank) const {
    return hosts_.of(rank) == hosts_.of(monitor_.rank());
  }

  health::Monitor& monitor_;
  const plan::Hosts& hosts_;
  Seconds heartbeat_;
  std::vector<const transport::NetworkTransport*> connections_;
  Position done_ = Position::start(monitor_.size());
  /// By rank: when a call was first found waiting for it after its loss, or on a broken connection.
  std::map<int, Clock::time_point> awaited_since_, broken_since_;
  bootstrap::ShortageWatch shortage_;
};

}  // namespace allfold::multihost

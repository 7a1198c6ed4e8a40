#include "multihost/losses.hpp"

#include <algorithm>
#include <cerrno>

#include "health/diagnosis.hpp"
#include "util/posix.hpp"
#include "util/text.hpp"

namespace allfold::multihost {
namespace {

/// Where its connection cannot be watched, what a dead rank had sent counts as on its way for as
/// long as bytes keep coming, with gaps of up to this. TCP sends a lost packet again after 0.2 s.
constexpr Seconds usual_gap{0.45};

/// A connection breaks when its rank dies, leaves or fails, and gossip about that gets this long to
/// come.
constexpr std::chrono::milliseconds time_to_explain{700};

/// Ranks tell each other their numbers of messages modulo 2^16.
std::uint16_t as_reported(std::uint64_t messages) { return static_cast<std::uint16_t>(messages); }

/// Whether `rank` cannot finish the collective before every rank has begun it.
bool waits_for_all(const Call& call, int rank) {
  return !is_to_root(call.kind) || rank == call.root;
}

void check_cuts(health::Monitor& monitor, const Call& call) {
  if (monitor.cuts().count() == 0) return;
  monitor.fail(monitor.cuts().error(monitor.rank(), {call.number, 0, call.signature}));
  monitor.throw_if_failed();
}

}  // namespace

health::FinishedCounts LossTracker::finished() const {
  health::FinishedCounts finished{monitor_.rank(), done_.collectives, {}};
  for (std::size_t peer = 0; peer < done_.sent.size(); ++peer) {
    if (const std::uint16_t sends = as_reported(done_.sent[peer]); sends != 0)
      finished.sends.push_back({static_cast<std::uint16_t>(peer), sends});
  }
  return finished;
}

std::optional<bool> LossTracker::has_done_its_part(int rank, const Call& call,
                                                   std::uint64_t collective) const {
  if (call.kind == CallKind::send) return false;
  const health::LastCounts& last = monitor_.board().slot(rank).last;
  if (const std::uint64_t sends = last.sends.load(); sends != 0) {
    if (call.kind == CallKind::recv) return sends - 1 != as_reported(done_.received[rank]);
    return last.collectives.load() - 1 >= collective;
  }
  const std::uint64_t begun = last.begun_by_all.load();
  if (waits_for_all(call, rank) && begun != 0 && begun - 1 < collective) return false;
  return std::nullopt;
}

void LossTracker::check_new(const Call& call, std::uint64_t collective) const {
  if (call.kind == CallKind::send) return monitor_.check_receiver(call.peer, call);
  if (call.kind == CallKind::recv || !monitor_.has_heard_of_loss()) return;
  check_cuts(monitor_, call);
  std::vector<int> needed = monitor_.lost_ranks();
  std::erase_if(needed, [&](int rank) {
    return has_done_its_part(rank, call, collective).value_or(!waits_for_all(call, rank));
  });
  if (!needed.empty()) monitor_.fail_for(needed, call);
}

bool LossTracker::needs(const BlockedCall& blocked, int rank, Clock::time_point now) {
  if (is_point_to_point(blocked.call.kind) && rank != blocked.call.peer) return false;
  const std::optional<bool> has_done = has_done_its_part(rank, blocked.call, blocked.collective);
  if (has_done == false) return true;
  return blocked.awaited.contains(rank) &&
         has_gone_silent(rank, has_done.has_value(), blocked.since, now);
}

bool LossTracker::may_yet_deliver(int rank, Clock::time_point now) {
  const std::optional<bool> has_sent = has_done_its_part(rank, {.kind = CallKind::recv}, 0);
  return has_sent != false && !has_gone_silent(rank, has_sent.has_value(), {}, now);
}

bool LossTracker::has_gone_silent(int rank, bool owes_data, Clock::time_point since,
                                  Clock::time_point now) {
  if (monitor_.cuts().separate(monitor_.rank(), rank)) return true;
  since = std::max(since, awaited_since_.try_emplace(rank, now).first->second);
  // The caller has looked again since then, so it has taken what shared memory held.
  if (shares_host(rank)) return now > since;
  return std::ranges::all_of(connections_, [&](const transport::NetworkTransport* connection) {
    const Seconds gap = owes_data ? heartbeat_ : longest_gap(*connection, rank);
    if (gap == Seconds{}) return now > since;
    return now - std::max(since, connection->last_received()) >= gap;
  });
}

// A process that has sent to this one has a connection, which ends after the last of its data.
Seconds LossTracker::longest_gap(const transport::NetworkTransport& connection, int rank) const {
  const transport::InboundState state = connection.inbound_state(rank);
  if (state == transport::InboundState::closed) return {};
  // A rank that nobody saw die may have left, and its process still use the connection.
  const bool is_gone = monitor_.presence(rank) != health::Presence::ended;
  return state == transport::InboundState::open && is_gone ? heartbeat_ : usual_gap;
}

void LossTracker::check_blocked(const BlockedCall& blocked, Clock::time_point now) {
  if (monitor_.has_heard_of_loss()) check_ranks(blocked, now);
  for (const transport::NetworkTransport* connection : connections_)
    check_connection(*connection, blocked, now);
}

void LossTracker::check_ranks(const BlockedCall& blocked, Clock::time_point now) {
  std::vector<int> needed = monitor_.lost_ranks();
  std::erase_if(needed, [&](int rank) { return !needs(blocked, rank, now); });
  if (!needed.empty()) monitor_.fail_for(needed, blocked.call);
  // A call that does not use the path which has failed ends on all ranks, if it is given the time.
  constexpr Seconds time_to_finish{0.4};
  if (blocked.collective != 0 && now - blocked.since >= time_to_finish)
    check_cuts(monitor_, blocked.call);
}

void LossTracker::check_connection(const transport::NetworkTransport& connection,
                                   const BlockedCall& blocked, Clock::time_point now) {
  const health::PostedCall call{blocked.call.number, 0, blocked.call.signature};
  for (const auto& [rank, is_sending] : blocked.awaited) {
    if (shares_host(rank) || monitor_.is_lost(rank)) continue;
    const auto reason = connection.connection_error(rank);
    if (!reason) {
      if (!connection.has_heard(rank)) shortage_.check(concat("connect to rank ", rank));
      continue;
    }
    // The broken connection is the outgoing one. The other may be bringing a dead rank's last data.
    const Clock::time_point since = broken_since_.try_emplace(rank, now).first->second;
    if (is_sending ? now - since < time_to_explain
                   : now - std::max(since, connection.last_received()) < heartbeat_)
      continue;
    throw PeerLostError(concat(health::heading(call), connection.name(), " cannot reach rank ",
                               rank, " from rank ", monitor_.rank(), ": ", *reason),
                        {rank}, call.number);
  }
}

void LossTracker::check_listeners() const {
  if (std::ranges::none_of(connections_, &transport::NetworkTransport::has_stopped_listening))
    return;
  errno = EMFILE;
  throw_system_error("take a connection from another host");
}

}  // namespace allfold::multihost

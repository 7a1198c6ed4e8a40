#include "multihost/losses.hpp"

#include <algorithm>

namespace allfold::multihost {
namespace {

/// Where its connection cannot be watched, what a dead rank had sent counts as on its way for as
/// long as bytes keep coming, with gaps of up to this. TCP sends a lost packet again after 0.2 s.
constexpr Seconds usual_gap{0.45};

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
  health::FinishedCounts finished{context_.monitor.rank(), done_.collectives, {}};
  for (std::size_t peer = 0; peer < done_.sent.size(); ++peer) {
    if (const std::uint16_t sends = as_reported(done_.sent[peer]); sends != 0)
      finished.sends.push_back({static_cast<std::uint16_t>(peer), sends});
  }
  return finished;
}

std::optional<bool> LossTracker::has_done_its_part(int rank, const Call& call,
                                                   std::uint64_t collective) const {
  if (call.kind == CallKind::send) return false;
  const health::LastCounts& last = context_.monitor.board().slot(rank).last;
  if (const std::uint64_t sends = last.sends.load(); sends != 0) {
    if (call.kind == CallKind::recv) return sends - 1 != as_reported(done_.received[rank]);
    return last.collectives.load() - 1 >= collective;
  }
  const std::uint64_t begun = last.begun_by_all.load();
  if (waits_for_all(call, rank) && begun != 0 && begun - 1 < collective) return false;
  return std::nullopt;
}

void LossTracker::check_new(const Call& call, std::uint64_t collective) const {
  health::Monitor& monitor = context_.monitor;
  if (call.kind == CallKind::send) return monitor.check_receiver(call.peer, call);
  if (call.kind == CallKind::recv || !monitor.has_heard_of_loss()) return;
  check_cuts(monitor, call);
  std::vector<int> needed = monitor.lost_ranks();
  std::erase_if(needed, [&](int rank) {
    return has_done_its_part(rank, call, collective).value_or(!waits_for_all(call, rank));
  });
  if (!needed.empty()) monitor.fail_for(needed, call);
}

bool LossTracker::needs(const ScheduledCall& scheduled, int rank, Clock::time_point now) {
  if (is_point_to_point(scheduled.call.kind) && rank != scheduled.call.peer) return false;
  const std::optional<bool> has_done =
      has_done_its_part(rank, scheduled.call, scheduled.collective);
  if (has_done == false) return true;
  return scheduled.awaits(rank) &&
         has_gone_silent(rank, has_done.has_value(), scheduled.since, now);
}

bool LossTracker::may_yet_deliver(int rank, Clock::time_point now) {
  const std::optional<bool> has_sent = has_done_its_part(rank, {.kind = CallKind::recv}, 0);
  return has_sent != false && !has_gone_silent(rank, has_sent.has_value(), {}, now);
}

bool LossTracker::has_gone_silent(int rank, bool owes_data, Clock::time_point since,
                                  Clock::time_point now) {
  const health::Monitor& monitor = context_.monitor;
  if (monitor.cuts().separate(monitor.rank(), rank)) return true;
  since = std::max(since, awaited_since_.try_emplace(rank, now).first->second);
  const transport::NetworkTransport& network = *context_.network;
  // The caller has looked again since then, so it has taken what shared memory held.
  if (&context_.transport_to(rank) != &network) return now > since;
  const Seconds gap = owes_data ? context_.heartbeat : longest_gap();
  if (gap == Seconds{}) return now > since;
  return now - std::max(since, network.last_received()) >= gap;
}

// Each rank that has sent to this one has a connection, which ends after the last of its data.
Seconds LossTracker::longest_gap() const {
  const health::Monitor& monitor = context_.monitor;
  const std::optional<int> open = context_.network->inbound_connections();
  if (!open) return usual_gap;
  int of_healthy_ranks = 0;
  int of_failed_ranks = 0;
  for (int rank = 0; rank < monitor.size(); ++rank) {
    if (context_.network->has_heard(rank) && monitor.presence(rank) == health::Presence::present)
      ++(monitor.board().has_failed(rank) ? of_failed_ranks : of_healthy_ranks);
  }
  if (*open > of_healthy_ranks + of_failed_ranks) return context_.heartbeat;
  return *open > of_healthy_ranks ? usual_gap : Seconds{};
}

void LossTracker::check_blocked(const ScheduledCall& scheduled, Clock::time_point now) {
  health::Monitor& monitor = context_.monitor;
  if (!monitor.has_heard_of_loss()) return;
  std::vector<int> needed = monitor.lost_ranks();
  std::erase_if(needed, [&](int rank) { return !needs(scheduled, rank, now); });
  if (!needed.empty()) monitor.fail_for(needed, scheduled.call);
  // A call that does not use the path which has failed ends on all ranks, if it is given the time.
  constexpr Seconds time_to_finish{0.4};
  if (scheduled.collective != 0 && now - scheduled.since >= time_to_finish)
    check_cuts(monitor, scheduled.call);
}

}  // namespace allfold::multihost

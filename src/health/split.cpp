#include "health/split.hpp"

#include <algorithm>
#include <bit>

#include "core/failure.hpp"
#include "health/diagnosis.hpp"
#include "health/gossip.hpp"
#include "util/back_off.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::health {
namespace {

/// How long gossip may take to reach every rank.
constexpr Seconds time_to_spread{0.4};

SplitBallot& ballot_of(const Monitor& monitor, int rank) {
  return monitor.board().slot(rank).split;
}

std::vector<ColorAndKey> gather_on_board(Monitor& monitor, const SplitRequest& request,
                                         std::uint64_t round) {
  const PostedCall& call = request.call;
  const Wait wait{call.number, call.signature, Clock::now(),
                  [&](int rank) { return ballot_of(monitor, rank).round.load() < round; }};
  int voted = 0;
  const auto all_voted = [&] {
    while (voted < monitor.size() && !wait.awaits(voted)) ++voted;
    return voted == monitor.size();
  };
  const auto period = monitor.board().inspection_period();
  bootstrap::poll_ranks_until(period, all_voted, [&](Clock::time_point /*start*/) {
    check_interrupt();
    request.watch();
    monitor.inspect(wait);
    if (monitor.failed() && !all_voted()) monitor.throw_if_failed();
  });
  monitor.end_wait();
  // A ballot does not say which call it is for.
  if (monitor.survey().may_disagree_at_split(round)) {
    if (const auto mismatch = find_mismatch(monitor.board(), monitor.rank(), call.number)) {
      monitor.fail(*mismatch);
      monitor.throw_if_failed();
    }
  }
  std::vector<ColorAndKey> all(monitor.size());
  for (int rank = 0; rank < monitor.size(); ++rank)
    all[rank] =
        std::bit_cast<ColorAndKey>(ballot_of(monitor, rank).color_and_key[round % 2].load());
  return all;
}

/// A member that is lost meanwhile is named by its rank in the parent.
void set_up_child(Monitor& monitor, const SplitRequest& request, const Gossip* gossip,
                  const std::vector<int>& members, std::uint64_t round) {
  const auto lost_members = [&] {
    std::vector<int> lost = monitor.lost_ranks();
    std::erase_if(lost, [&](int rank) {
      return std::ranges::count(members, rank) == 0 ||
             ballot_of(monitor, rank).completed.load() >= round;
    });
    return lost;
  };
  // A replica of the board does not show that a member which has ended had completed the split.
  const Seconds grace = gossip == nullptr ? Seconds{} : time_to_spread;
  Clock::time_point deadline = Clock::time_point::max();
  const auto watch = [&] {
    request.watch();
    const std::vector<int> lost = lost_members();
    if (lost.empty()) return;
    deadline = std::min(deadline, deadline_after(grace));
    if (Clock::now() >= deadline) monitor.loss_error(lost, request.call).raise();
  };
  try {
    request.set_up(
        rendezvous_among(monitor, gossip, request.parent_id, members, concat("split ", round)),
        watch);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::peer_lost) throw;
    // Its ranks are the new communicator's, which the caller will never see. The same loss soon
    // shows in the old one.
    const Clock::time_point limit = deadline_after(Seconds{0.5});
    bootstrap::poll_ranks_until(
        monitor.board().inspection_period(),
        [&] { return !lost_members().empty() || Clock::now() >= limit; },
        [&](Clock::time_point /*start*/) {
          check_interrupt();
          request.watch();
        });
    if (const auto lost = lost_members(); !lost.empty())
      monitor.loss_error(lost, request.call).raise();
    throw;
  }
  ballot_of(monitor, monitor.rank()).completed.store(round);
}

}  // namespace

bootstrap::Rendezvous rendezvous_among(const Monitor& monitor, const Gossip* gossip,
                                       const UniqueId& parent_id, const std::vector<int>& members,
                                       std::string purpose) {
  for (const int member : members) purpose += concat(" ", member);
  bootstrap::Rendezvous rendezvous{
      bootstrap::derive_id(parent_id, purpose), static_cast<int>(members.size()),
      static_cast<int>(std::ranges::find(members, monitor.rank()) - members.begin())};
  if (gossip == nullptr) return rendezvous;
  const PeerTable& peers = gossip->peers();
  const PeerEntry& first = peers[members.front()];
  if (std::ranges::all_of(members, [&](int rank) { return peers[rank].host == first.host; }))
    return rendezvous;
  rendezvous.id = bootstrap::with_server_address(
      rendezvous.id, {0, static_cast<std::uint16_t>(first.port), {first.address}});
  rendezvous.spans_hosts = true;
  rendezvous.serves = rendezvous.rank == 0;
  rendezvous.host = peers[monitor.rank()].host;
  return rendezvous;
}

void split(Monitor& monitor, const SplitRequest& request, Gossip* gossip,
           const std::function<std::vector<ColorAndKey>(ColorAndKey)>& all_gather) {
  const ColorAndKey own{request.color, request.key};
  SplitBallot& ballot = ballot_of(monitor, monitor.rank());
  const std::uint64_t round = ballot.round.load() + 1;
  ballot.color_and_key[round % 2].store(std::bit_cast<std::uint64_t>(own));
  ballot.round.store(round);
  try {
    if (gossip != nullptr && !all_gather) gossip->announce_split();
    const auto all = all_gather ? all_gather(own) : gather_on_board(monitor, request, round);
    if (request.color < 0) return;
    std::vector<int> members;
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      if (all[rank][0] == request.color) members.push_back(rank);
    }
    std::ranges::stable_sort(members, {}, [&](int rank) { return all[rank][1]; });
    set_up_child(monitor, request, gossip, members, round);
  } catch (...) {
    monitor.fail(as_seen_by_peers(std::current_exception(), monitor.rank()));
    monitor.end_wait();
    if (gossip != nullptr) gossip->wake();
    throw;
  }
}

}  // namespace allfold::health

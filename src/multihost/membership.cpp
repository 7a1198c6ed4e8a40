// `split` and `shrink` across hosts. The first rank of each new communicator brings it together.
#include <algorithm>

#include "core/failure.hpp"
#include "multihost/backend.hpp"

namespace allfold::multihost {
namespace {

/// How long news may take to reach every rank.
constexpr Seconds time_to_spread{0.4};
/// A rank's thread for news answers at once, unless its process is stopped or cut off.
constexpr Seconds time_to_consent{3};

bootstrap::Rendezvous place_among(const MultihostBackend& parent, const std::vector<int>& members,
                                  std::string purpose) {
  for (const int member : members) purpose += concat(" ", member);
  const auto own = std::ranges::find(members, parent.engine.monitor().rank()) - members.begin();
  bootstrap::Rendezvous place{bootstrap::derive_id(parent.roster.id, purpose),
                              static_cast<int>(members.size()), static_cast<int>(own)};
  const health::Roster::Entry& first = parent.roster.ranks[members.front()];
  place.spans_hosts = std::ranges::any_of(
      members, [&](int rank) { return parent.roster.ranks[rank].host != first.host; });
  if (!place.spans_hosts) return place;
  place.id = bootstrap::with_server_address(place.id, {0, first.port, {first.address}});
  place.serves = place.port_is_open = own == 0;
  place.host = parent.roster.ranks[members[own]].host;
  return place;
}

std::vector<int> vote_on_split(MultihostBackend& parent, std::uint64_t number, int color, int key) {
  using Ballot = std::array<int, 2>;
  const health::Monitor& monitor = parent.engine.monitor();
  Reducer& reducer = parent.engine.reducer();
  // Memory that a GPU's copies can reach too.
  const auto memory = reducer.allocate(monitor.size() * sizeof(Ballot));
  const std::span ballots(reinterpret_cast<Ballot*>(memory.get()), monitor.size());
  ballots[monitor.rank()] = {color, key};
  // It travels as an all-gather, and is compared as a split.
  Call call{.kind = CallKind::all_gather,
            .input = memory.get() + monitor.rank() * sizeof(Ballot),
            .output = memory.get(),
            .count = sizeof(Ballot),
            .signature = Signature::of(CallKind::split),
            .number = number};
  parent.run(call);
  std::vector<int> members;
  for (int rank = 0; rank < monitor.size(); ++rank) {
    if (ballots[rank][0] == color) members.push_back(rank);
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return ballots[rank][1]; });
  return members;
}

}  // namespace

void MultihostBackend::split(const health::SplitRequest& request) {
  health::Monitor& monitor = engine.monitor();
  const std::uint64_t round = ++monitor.board().slot(monitor.rank()).split.round;
  try {
    const std::vector<int> members =
        vote_on_split(*this, request.call.number, request.color, request.key);
    if (request.color < 0) return;
    health::set_up_split(monitor, request.call, members,
                         place_among(*this, members, concat("split ", round)), time_to_spread,
                         request.watch, request.set_up);
  } catch (...) {
    monitor.fail(as_seen_by_peers(std::current_exception(), monitor.rank()));
    notice_failure();
    throw;
  }
}

void MultihostBackend::shrink(const health::ShrinkRequest& request) {
  health::shrink(
      engine.monitor(), request,
      {[&](const std::vector<int>& members, std::string purpose) {
         return place_among(*this, members, std::move(purpose));
       },
       [&] { gossip.announce_vote(); }, [&](const std::vector<int>& ranks) { gossip.probe(ranks); },
       [&] { return gossip.is_stalled(); }, time_to_consent});
}

}  // namespace allfold::multihost

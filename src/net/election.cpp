// `split` and `shrink` across hosts. The first rank of each new communicator brings it together.
#include <algorithm>
#include <numeric>

#include "base/failure.hpp"
#include "base/math.hpp"
#include "base/process.hpp"
#include "control/diagnosis.hpp"
#include "net/backend.hpp"
#include "net/entry.hpp"

namespace allfold::net {
namespace {

using control::Presence;
using Watch = std::function<void()>;

/// How long news may take to reach every rank.
constexpr Seconds time_to_spread{0.4};

control::Place place_among(const NetBackend& parent, const std::vector<int>& members,
                           std::string purpose) {
  for (const int member : members) purpose += concat(" ", member);
  const auto own = std::ranges::find(members, parent.engine.session().rank()) - members.begin();
  control::Place place{control::derive_id(parent.roster.id, purpose),
                       static_cast<int>(members.size()), static_cast<int>(own)};
  const Roster::Entry& first = parent.roster.ranks[members.front()];
  place.spans_hosts = std::ranges::any_of(
      members, [&](int rank) { return parent.roster.ranks[rank].host != first.host; });
  if (!place.spans_hosts) return place;
  place.id = control::with_venue(place.id, {0, first.port, {first.address}});
  place.serves = place.port_is_open = own == 0;
  place.host = parent.roster.ranks[members[own]].host;
  return place;
}

std::uint64_t checksum_of(std::span<const int> ranks) {
  return std::accumulate(ranks.begin(), ranks.end(), std::uint64_t{0}, mix_into) | 1U;
}

/// Ranks that count the dead differently meet at different places, until the news has reached
/// them all. An attempt holds once every member has said that it is set up.
class Shrink {
 public:
  Shrink(NetBackend& parent, std::span<const int> exclude, Seconds timeout, const Watch& watch)
      : parent_(parent),
        session_(parent.engine.session()),
        timeout_(timeout),
        watch_(watch),
        vote_{session_.rank(), parent.shrinks + 1, checksum_of(exclude), 0},
        voters_(control::shrink_candidates(session_, exclude)) {}

  void run(const control::Election::SetUp& set_up) {
    parent_.overlay.start_mending();
    parent_.overlay.cast(vote_);
    wait_for([&] { return silent(survivors(), 0); });
    ++parent_.shrinks;
    while (!attempt(survivors(), set_up)) {
    }
  }

 private:
  [[nodiscard]] std::vector<int> survivors() const {
    std::vector<int> ranks = voters_;
    std::erase_if(ranks, [&](int rank) { return session_.presence(rank) != Presence::present; });
    return ranks;
  }

  /// Those of `ranks` that have not cast the vote for `members`.
  [[nodiscard]] std::vector<int> silent(std::vector<int> ranks, std::uint64_t members) const {
    std::vector<bool> heard(session_.size());
    for (const control::Vote& vote : parent_.overlay.votes()) {
      if (vote.shrink != vote_.shrink || vote.members != members) continue;
      heard[vote.rank] = true;
      if (vote.excluded == vote_.excluded || !std::ranges::binary_search(ranks, vote.rank))
        continue;
      const std::vector<int> pair{std::min(vote.rank, vote_.rank), std::max(vote.rank, vote_.rank)};
      ++parent_.shrinks;
      throw MismatchError(
          concat("shrink: ", spell_ranks(pair), " passed different lists of ranks to exclude"),
          pair);
    }
    std::erase_if(ranks, [&](int rank) { return heard[rank]; });
    return ranks;
  }

  void wait_for(const std::function<std::vector<int>()>& missing) const {
    const Clock::time_point deadline = deadline_after(timeout_);
    for (std::vector<int> late = missing(); !late.empty(); late = missing()) {
      if (Clock::now() >= deadline) throw control::late_for_shrink(late, timeout_);
      std::this_thread::sleep_for(std::chrono::milliseconds{2});
      check_interrupt();
      watch_();
    }
  }

  bool attempt(const std::vector<int>& members, const control::Election::SetUp& set_up) {
    control::Place place = place_among(parent_, members, concat("shrink ", vote_.shrink));
    const std::uint64_t checksum = checksum_of(members);
    const auto is_doomed = [&] {
      return std::ranges::any_of(silent(members, checksum), [&](int rank) {
        return session_.presence(rank) != Presence::present;
      });
    };
    place.watch = [&] {
      watch_();
      if (is_doomed()) throw PeerLostError("a rank was lost during shrink");
    };
    try {
      set_up(place);
    } catch (const PeerLostError&) {
      const Clock::time_point deadline = deadline_after(5 * time_to_spread);
      wait_for([&] {
        return survivors() != members || Clock::now() >= deadline ? std::vector<int>{} : members;
      });
      if (survivors() == members) throw;
      return false;
    }
    parent_.overlay.cast({vote_.rank, vote_.shrink, vote_.excluded, checksum});
    // A rank may have voted just before it died, and some have heard that already.
    Clock::time_point last_call = Clock::time_point::max();
    wait_for([&] {
      if (is_doomed()) last_call = std::min(last_call, deadline_after(time_to_spread));
      return Clock::now() >= last_call ? std::vector<int>{} : silent(members, checksum);
    });
    return silent(members, checksum).empty();
  }

  NetBackend& parent_;
  control::Session& session_;
  Seconds timeout_;
  const Watch& watch_;
  control::Vote vote_;
  std::vector<int> voters_;
};

std::vector<int> vote_on_split(NetBackend& parent, std::uint64_t number, int color, int key) {
  using Ballot = std::array<int, 2>;
  const control::Session& session = parent.engine.session();
  Stager& stager = parent.engine.stager();
  // Memory that a GPU's copies can reach too.
  const auto memory = stager.allocate(session.size() * sizeof(Ballot));
  const std::span ballots(reinterpret_cast<Ballot*>(memory.get()), session.size());
  ballots[session.rank()] = {color, key};
  Call call{.kind = CallKind::split,
            .input = memory.get() + session.rank() * sizeof(Ballot),
            .output = memory.get(),
            .count = sizeof(Ballot),
            .signature = control::split_signature,
            .number = number};
  parent.run(call);
  std::vector<int> members;
  for (int rank = 0; rank < session.size(); ++rank) {
    if (ballots[rank][0] == color) members.push_back(rank);
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return ballots[rank][1]; });
  return members;
}

}  // namespace

void split(Backend& parent, std::uint64_t call, int color, int key, const Watch& watch,
           const control::Election::SetUp& set_up) {
  auto& backend = static_cast<NetBackend&>(parent);
  control::Session& session = backend.engine.session();
  const std::uint32_t round = ++backend.splits;
  try {
    const std::vector<int> members = vote_on_split(backend, call, color, key);
    if (color < 0) return;
    control::Place place = place_among(backend, members, concat("split ", round));
    // Not the session's failure as such: ranks of another colour may be done and have aborted it.
    place.watch = [&] {
      watch();
      std::vector<int> dead = members;
      std::erase_if(dead, [&](int rank) { return session.presence(rank) != Presence::dead; });
      std::ranges::sort(dead);
      if (!dead.empty())
        control::death_error(session.board(), dead, {call, 0, control::split_signature}).raise();
      for (const control::Vote& vote : backend.overlay.votes()) {
        if (vote.shrink == 0 && vote.excluded == round &&
            std::ranges::count(members, vote.rank) > 0)
          session.throw_if_failed();
      }
    };
    try {
      set_up(place);
    } catch (const PeerLostError&) {
      // Its ranks are the new communicator's, which the caller will never see.
      std::this_thread::sleep_for(time_to_spread);
      place.watch();
      throw;
    }
  } catch (...) {
    session.fail(as_seen_by_peers(std::current_exception(), session.rank()));
    backend.overlay.cast({session.rank(), 0, round, 0});
    throw;
  }
}

void shrink(Backend& parent, std::span<const int> exclude, Seconds timeout, const Watch& watch,
            const control::Election::SetUp& set_up) {
  Shrink(static_cast<NetBackend&>(parent), exclude, timeout, watch).run(set_up);
}

}  // namespace allfold::net

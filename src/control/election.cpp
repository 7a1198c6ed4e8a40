#include "control/election.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "base/failure.hpp"
#include "base/math.hpp"
#include "base/process.hpp"
#include "base/text.hpp"
#include "control/diagnosis.hpp"
#include "control/identity.hpp"

namespace allfold::control {
namespace {

constexpr std::uint64_t pack(std::uint64_t high, std::uint32_t low) { return high << 32U | low; }
constexpr std::uint32_t high_of(std::uint64_t word) { return word >> 32U; }
constexpr std::uint32_t low_of(std::uint64_t word) { return word; }

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

template <class Predicate>
std::vector<int> those(std::vector<int> ranks, Predicate holds) {
  std::erase_if(ranks, [&](int rank) { return !holds(rank); });
  return ranks;
}

}  // namespace

TimeoutError late_for_shrink(const std::vector<int>& late, Seconds timeout) {
  return TimeoutError(concat("shrink: ", spell_ranks(late), " did not arrive within ",
                             timeout.count(), " s; exclude a rank that will not call it"),
                      late);
}

Place Election::place_among(const std::vector<int>& members, std::string purpose) const {
  for (const int member : members) purpose += concat(" ", member);
  const auto rank = std::ranges::find(members, session_.rank()) - members.begin();
  return {derive_id(id_, concat(session_.job(), " ", purpose)), static_cast<int>(members.size()),
          static_cast<int>(rank)};
}

void Election::wait_until(const std::function<bool()>& done,
                          const std::function<void()>& inspect) const {
  using std::chrono::microseconds;
  auto next_inspection = Clock::now() + inspection_period;
  for (microseconds nap{10}; !done(); nap = std::min(nap * 5 / 4, microseconds{5000})) {
    std::this_thread::sleep_for(nap);
    if (Clock::now() < next_inspection || done()) continue;
    next_inspection = Clock::now() + inspection_period;
    check_interrupt();
    watch_();
    inspect();
  }
}

void Election::split(std::uint64_t call, int color, int key, const SetUp& set_up) {
  SplitBallot& mine = slot(session_.rank()).split;
  const std::uint64_t round = mine.round.load() + 1;
  try {
    const std::vector<int> members = vote_on_split(call, round, color, key);
    if (color < 0) return;
    Place place = place_among(members, concat("split ", round));
    // Not the session's failure as such: ranks of another colour may be done and have aborted it.
    place.watch = [&] {
      watch_();
      const auto dead =
          those(members, [&](int rank) { return session_.presence(rank) == Presence::dead; });
      if (!dead.empty()) death_error(session_.board(), dead, {call, 0, split_signature}).raise();
      const auto has_withdrawn = [&](int rank) {
        return slot(rank).split.withdrawn.load() == round;
      };
      if (std::ranges::any_of(members, has_withdrawn)) session_.throw_if_failed();
    };
    try {
      set_up(place);
    } catch (const PeerLostError&) {
      // Its ranks are the new communicator's, which the caller will never see.
      place.watch();
      throw;
    }
  } catch (...) {
    session_.fail(as_seen_by_peers(std::current_exception(), session_.rank()));
    session_.end_wait();
    mine.withdrawn.store(round);
    throw;
  }
}

std::vector<int> Election::vote_on_split(std::uint64_t call, std::uint64_t round, int color,
                                         int key) {
  SplitBallot& mine = slot(session_.rank()).split;
  mine.color_and_key[round % 2].store(pack(static_cast<std::uint32_t>(color), key));
  mine.round.store(round);

  const std::vector<int> everyone = all_ranks(session_.size());
  const Wait wait{call, split_signature, Clock::now(),
                  [&](int rank) { return slot(rank).split.round.load() < round; }};
  const auto all_voted = [&] { return std::ranges::none_of(everyone, wait.awaits); };
  wait_until(all_voted, [&] {
    session_.inspect(wait);
    if (session_.failed() && !all_voted()) session_.throw_if_failed();
  });
  session_.end_wait();

  const auto vote_of = [&](int rank) { return slot(rank).split.color_and_key[round % 2].load(); };
  std::vector<int> members =
      those(everyone, [&](int rank) { return static_cast<int>(high_of(vote_of(rank))) == color; });
  std::ranges::stable_sort(members, {},
                           [&](int rank) { return static_cast<int>(low_of(vote_of(rank))); });
  return members;
}

// Each attempt has a vote, a set-up and a verdict. Ranks that count the dead differently meet at
// different places, until one of them notices and decides against the attempt. The verdict is one
// word that is written once, so the ranks never part ways on whether set-up worked.
void Election::shrink(std::span<const int> exclude, Seconds timeout, const SetUp& set_up) {
  const std::vector<int> voters = shrink_candidates(session_, exclude);
  std::uint64_t checksum = 0;
  for (const int rank : exclude) checksum = mix_into(checksum, rank);
  const auto is_present = [&](int rank) { return session_.presence(rank) == Presence::present; };
  for (bool worked = false; !worked;) {
    const std::uint64_t attempt = vote_on_shrink(voters, low_of(checksum), timeout);
    worked = try_shrink(attempt, those(voters, is_present), timeout, set_up);
  }
}

std::vector<int> shrink_candidates(const Session& session, std::span<const int> exclude) {
  const std::optional<Error> failure = session.failure();
  if (exclude.empty() && failure && failure->kind() == ErrorKind::timeout) {
    exclude = failure->ranks();
    if (std::ranges::binary_search(exclude, session.rank())) {
      throw TimeoutError(concat("shrink drops this rank, which came too late: ", failure->what()),
                         failure->ranks(), failure->call());
    }
  }
  return those(all_ranks(session.size()),
               [&](int rank) { return !std::ranges::binary_search(exclude, rank); });
}

std::uint64_t Election::vote_on_shrink(const std::vector<int>& voters, std::uint64_t checksum,
                                       Seconds timeout) {
  const auto vote_of = [&](int rank) { return slot(rank).shrink.attempt_and_checksum.load(); };
  const int self = session_.rank();
  std::uint64_t attempt = high_of(vote_of(self)) + 1;
  // A rank that sat out an earlier shrink must not join it now.
  while (verdict(attempt).has_value()) ++attempt;
  std::vector<int> missing;
  const auto all_voted = [&] {
    // A rank that gave up on a vote and called again is ahead.
    for (const int rank : voters)
      attempt = std::max<std::uint64_t>(attempt, high_of(vote_of(rank)));
    slot(self).shrink.attempt_and_checksum.store(pack(attempt, checksum));
    missing.clear();
    for (const int rank : voters) {
      const std::uint64_t vote = vote_of(rank);
      if (high_of(vote) == attempt && low_of(vote) != checksum) {
        const std::vector<int> pair{std::min(self, rank), std::max(self, rank)};
        throw MismatchError(
            concat("shrink: ", spell_ranks(pair), " passed different lists of ranks to exclude"),
            pair);
      }
      if (high_of(vote) != attempt && session_.presence(rank) == Presence::present)
        missing.push_back(rank);
    }
    return missing.empty();
  };
  wait_until(all_voted, [&, deadline = deadline_after(timeout)] {
    if (Clock::now() >= deadline) throw late_for_shrink(missing, timeout);
  });
  return attempt;
}

bool Election::try_shrink(std::uint64_t attempt, const std::vector<int>& members, Seconds timeout,
                          const SetUp& set_up) {
  const auto is_unready = [&](int rank) { return slot(rank).shrink.ready.load() != attempt; };
  const auto is_doomed = [&] {
    const auto has_quit = [&](int rank) {
      return (session_.presence(rank) != Presence::present ||
              high_of(slot(rank).shrink.attempt_and_checksum.load()) > attempt) &&
             is_unready(rank);
    };
    return std::ranges::any_of(members, has_quit) || verdict(attempt) == false;
  };
  Place place = place_among(members, concat("shrink ", attempt));
  place.watch = [&] {
    watch_();
    if (is_doomed()) throw PeerLostError("a rank was lost during shrink");
  };
  try {
    set_up(place);
    slot(session_.rank()).shrink.ready.store(attempt);
    const auto all_ready = [&] { return std::ranges::none_of(members, is_unready); };
    wait_until([&] { return all_ready() || is_doomed(); },
               [&, deadline = deadline_after(timeout)] {
                 if (Clock::now() >= deadline)
                   throw late_for_shrink(those(members, is_unready), timeout);
               });
    return decide(attempt, all_ready());
  } catch (const PeerLostError&) {
    return decide(attempt, false);
  } catch (...) {
    decide(attempt, false);
    throw;
  }
}

std::optional<bool> Election::verdict(std::uint64_t attempt) const {
  const std::uint64_t word = session_.board().header().shrink_verdict[attempt % 2].load();
  if (high_of(word) < attempt) return std::nullopt;
  return word == pack(attempt, 1);
}

bool Election::decide(std::uint64_t attempt, bool worked) {
  auto& cell = session_.board().header().shrink_verdict[attempt % 2];
  std::uint64_t word = cell.load();
  while (high_of(word) < attempt &&
         !cell.compare_exchange_weak(word, pack(attempt, worked ? 1 : 0))) {
  }
  return *verdict(attempt);
}

}  // namespace allfold::control

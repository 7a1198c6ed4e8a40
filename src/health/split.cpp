#include "health/split.hpp"

#include <algorithm>
#include <thread>

#include "bootstrap/identity.hpp"
#include "core/failure.hpp"
#include "health/diagnosis.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::health {
namespace {

constexpr std::uint64_t pack(std::uint64_t high, std::uint32_t low) { return high << 32U | low; }
constexpr int high_of(std::uint64_t word) { return static_cast<int>(word >> 32U); }
constexpr int low_of(std::uint64_t word) { return static_cast<int>(word); }

SplitBallot& ballot_of(const Monitor& monitor, int rank) {
  return monitor.board().slot(rank).split;
}

std::vector<int> vote_on_split(Monitor& monitor, const PostedCall& call, std::uint64_t round,
                               int color, int key, const std::function<void()>& watch) {
  SplitBallot& mine = ballot_of(monitor, monitor.rank());
  mine.color_and_key[round % 2].store(pack(static_cast<std::uint32_t>(color), key));
  mine.round.store(round);

  const Wait wait{call.number, call.signature, Clock::now(),
                  [&](int rank) { return ballot_of(monitor, rank).round.load() < round; }};
  const auto all_voted = [&] {
    for (int rank = 0; rank < monitor.size(); ++rank) {
      if (wait.awaits(rank)) return false;
    }
    return true;
  };
  poll_until(all_voted, [&] {
    watch();
    monitor.inspect(wait);
    if (monitor.failed() && !all_voted()) monitor.throw_if_failed();
  });
  monitor.end_wait();
  // A ballot does not say which call it is for.
  if (const auto mismatch = find_mismatch(monitor.board(), monitor.rank(), call.number)) {
    monitor.fail(*mismatch);
    monitor.throw_if_failed();
  }

  const auto vote_of = [&](int rank) {
    return ballot_of(monitor, rank).color_and_key[round % 2].load();
  };
  std::vector<int> members;
  for (int rank = 0; rank < monitor.size(); ++rank) {
    if (high_of(vote_of(rank)) == color) members.push_back(rank);
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return low_of(vote_of(rank)); });
  return members;
}

}  // namespace

bootstrap::Rendezvous place_on_host(const Monitor& monitor, const UniqueId& id,
                                    const std::vector<int>& members, std::string purpose) {
  for (const int member : members) purpose += concat(" ", member);
  const auto rank = std::ranges::find(members, monitor.rank()) - members.begin();
  return {bootstrap::derive_id(id, concat(monitor.id(), " ", purpose)),
          static_cast<int>(members.size()), static_cast<int>(rank)};
}

void poll_until(const std::function<bool()>& done, const std::function<void()>& inspect) {
  using std::chrono::microseconds;
  auto next_inspection = Clock::now() + inspection_period;
  for (microseconds nap{10}; !done(); nap = std::min(nap * 5 / 4, microseconds{5000})) {
    if (Clock::now() >= next_inspection) {
      next_inspection = Clock::now() + inspection_period;
      check_interrupt();
      inspect();
    }
    std::this_thread::sleep_for(nap);
  }
}

void set_up_split(Monitor& monitor, const PostedCall& call, const std::vector<int>& members,
                  bootstrap::Rendezvous place, Seconds grace, const std::function<void()>& watch,
                  const bootstrap::SetUp& set_up) {
  const std::uint64_t round = ballot_of(monitor, monitor.rank()).round.load();
  const auto lost_members = [&] {
    std::vector<int> lost = monitor.lost_ranks();
    std::erase_if(lost, [&](int rank) {
      return std::ranges::count(members, rank) == 0 ||
             ballot_of(monitor, rank).completed.load() >= round;
    });
    return lost;
  };
  Clock::time_point deadline = Clock::time_point::max();
  place.watch = [&] {
    watch();
    const std::vector<int> lost = lost_members();
    if (lost.empty()) return;
    deadline = std::min(deadline, deadline_after(grace));
    if (Clock::now() >= deadline) monitor.loss_error(lost, call).raise();
  };
  try {
    set_up(place);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::peer_lost) throw;
    // Its ranks are the new communicator's, which the caller will never see. The same loss soon
    // shows in the old one.
    const Clock::time_point limit = deadline_after(Seconds{0.5});
    poll_until([&] { return !lost_members().empty() || Clock::now() >= limit; }, watch);
    if (const auto lost = lost_members(); !lost.empty()) monitor.loss_error(lost, call).raise();
    throw;
  }
  ballot_of(monitor, monitor.rank()).completed.store(round);
}

void split(Monitor& monitor, const SplitRequest& request) {
  const auto& [id, call, color, key, watch, set_up] = request;
  const std::uint64_t round = ballot_of(monitor, monitor.rank()).round.load() + 1;
  try {
    const std::vector<int> members = vote_on_split(monitor, call, round, color, key, watch);
    if (color < 0) return;
    set_up_split(monitor, call, members,
                 place_on_host(monitor, id, members, concat("split ", round)), {}, watch, set_up);
  } catch (...) {
    monitor.fail(as_seen_by_peers(std::current_exception(), monitor.rank()));
    monitor.end_wait();
    throw;
  }
}

}  // namespace allfold::health

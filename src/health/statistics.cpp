#include "health/statistics.hpp"

#include <algorithm>
#include <map>
#include <thread>

#include "util/clock.hpp"

namespace allfold::health {
namespace {

DelayTally tally_with(const Board& board, std::span<const Delay> delays) {
  DelayTally tally{{}, board.header().span.load()};
  for (int rank = 0; rank < board.size(); ++rank)
    tally.ranks.push_back(board.slot(rank).lateness.load());
  const double scheduling_delay = to_seconds(board.header().scheduling_delay.load());
  for (const Delay& delay : delays)
    delay.seconds >= scheduling_delay ? tally.add(delay) : tally.pass(delay.time);
  return tally;
}

DelayTally current_tally(const Board& board) {
  // A rank may be stopped, or have died, in the middle of its tally.
  constexpr int most_attempts = 8;
  const auto& tallies = board.header().tallies;
  for (int attempt = 1;; ++attempt) {
    const std::uint64_t before = tallies.load();
    DelayTally tally = tally_with(board, find_delays(board.logs(), now_nanoseconds()).delays);
    if ((before % 2 == 0 && tallies.load() == before) || attempt == most_attempts) return tally;
    std::this_thread::yield();
  }
}

std::vector<LinkStatistics> read_links(const Board& board) {
  std::map<std::pair<int, int>, LinkStatistics> by_hosts;
  for (int rank = 0; rank < board.size(); ++rank) {
    const WorstLink own = board.slot(rank).link.load();
    if (own.waited <= 0) continue;
    const int host = board.slot(rank).identity.load().host;
    LinkStatistics& link =
        by_hosts.try_emplace({own.from_host, host}, LinkStatistics{own.from_host, host})
            .first->second;
    link.bytes += own.bytes;
    link.waiting_seconds = std::max(link.waiting_seconds, to_seconds(own.waited));
    link.is_slow |= own.is_slow != 0;
  }
  std::vector<LinkStatistics> links;
  links.reserve(by_hosts.size());
  for (const auto& [hosts, link] : by_hosts) links.push_back(link);
  std::ranges::stable_sort(links, std::greater{}, &LinkStatistics::waiting_seconds);
  return links;
}

}  // namespace

void tally_delays(const Board& board, std::span<const Delay> delays) {
  auto& tallies = board.header().tallies;
  std::uint64_t before = tallies.load();
  if (before % 2 != 0) return;
  // All that takes time or memory comes before the lock, which then only fails if it is outdated.
  const LoggedDelays logged = find_delays(board.logs(), now_nanoseconds());
  DelayTally tally = tally_with(board, board.is_replica() ? delays : logged.delays);
  tally.age();
  if (!tallies.compare_exchange_strong(before, before + 1)) return;
  for (int rank = 0; rank < board.size(); ++rank) {
    board.slot(rank).lateness.store(tally.ranks[rank]);
    if (!board.is_replica()) board.logs()[rank].tallied.store(logged.tallied[rank]);
  }
  board.header().span.store(tally.span);
  tallies.store(before + 2);
}

Statistics read_statistics(const Board& board) {
  const DelayTally tally = current_tally(board);
  const std::vector<double> slowdowns = tally.slowdowns();
  Statistics statistics{.ranks = {}, .stragglers = {}, .links = read_links(board)};
  for (int rank = 0; rank < board.size(); ++rank) {
    const RankCounts& counts = board.slot(rank).counts;
    statistics.ranks.push_back({counts.all_calls(), counts.all_bytes(), to_seconds(counts.waited),
                                tally.ranks[rank].count, tally.ranks[rank].seconds,
                                slowdowns[rank]});
    if (slowdowns[rank] > 0) statistics.stragglers.push_back(rank);
  }
  std::ranges::stable_sort(statistics.stragglers, std::greater{},
                           [&](int rank) { return slowdowns[rank]; });
  return statistics;
}

}  // namespace allfold::health

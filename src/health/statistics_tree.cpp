#include "health/statistics_tree.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "health/statistics.hpp"
#include "util/math.hpp"

namespace allfold::health {
namespace {

using RankUpdate = StatisticsUpdate::RankUpdate;

/// Between two updates on one link, unless arrivals pile up.
constexpr std::int64_t update_period = 2 * std::chrono::nanoseconds{inspection_period}.count();

std::uint64_t counts_of(const RankUpdate& update) {
  return update.calls + static_cast<std::uint64_t>(update.waited) +
         static_cast<std::uint64_t>(update.waited_anywhere) +
         static_cast<std::uint64_t>(update.link.waited);
}

std::uint64_t verdict_of(const RankUpdate& update, bool has_lateness) {
  if (!has_lateness || update.lateness.count == 0) return update.link.is_slow;
  return mix_into(mix_into(update.link.is_slow, update.lateness.count),
                  std::bit_cast<std::uint64_t>(update.lateness.recent.sum));
}

template <class Item>
std::vector<Item> take_first(std::vector<Item>& items, std::size_t most) {
  const auto end = items.begin() + static_cast<std::ptrdiff_t>(std::min(items.size(), most));
  std::vector<Item> taken(items.begin(), end);
  items.erase(items.begin(), end);
  return taken;
}

/// A peer wrote it, and sums of many must not overflow.
bool is_plausible(const Arrivals& arrivals, int size) {
  constexpr std::int64_t longest = std::int64_t{1} << 50U;
  const auto is_time = [](std::int64_t time, std::int64_t most) {
    return time >= 0 && time <= most;
  };
  return arrivals.ranks > 0 && arrivals.ranks <= size && arrivals.slowest >= 0 &&
         arrivals.slowest < size && is_time(arrivals.total_work, longest * arrivals.ranks) &&
         is_time(arrivals.most_work, longest) && is_time(arrivals.wait_of_slowest, longest) &&
         is_time(arrivals.longest_wait, longest);
}

}  // namespace

StatisticsTree::StatisticsTree(Monitor& monitor) : monitor_(monitor) {
  const int rank = monitor.rank();
  const int reach = rank == 0 ? monitor.size() : rank & -rank;
  parent_ = rank == 0 ? -1 : rank - reach;
  subtree_ = std::min(reach, monitor.size() - rank);
  if (parent_ >= 0) neighbours_[parent_];
  for (int distance = 1; distance < subtree_; distance *= 2) neighbours_[rank + distance];
  own_counts_ = counts_of(read(rank));
}

void StatisticsTree::collect() {
  const Board& board = monitor_.board();
  if (const auto link = monitor_.links().find_worst()) {
    board.slot(monitor_.rank()).link.store(*link);
    if (Tracer* tracer = monitor_.tracer()) tracer->note_link(*link);
  }
  const std::uint64_t counts = counts_of(read(monitor_.rank()));
  if (std::exchange(own_counts_, counts) != counts) ++changes_;
  add(monitor_.counters().take_report());
  if (parent_ >= 0 || (complete_.collectives.empty() && complete_.messages.empty())) return;

  const std::int64_t now = now_nanoseconds();
  std::vector<Delay> delays;
  for (const Arrivals& arrivals : std::exchange(complete_.collectives, {})) {
    if (const auto delay = arrivals.delay(now)) delays.push_back(*delay);
  }
  for (const auto [rank, nanoseconds] : std::exchange(complete_.messages, {}))
    delays.push_back({static_cast<int>(rank), to_seconds(nanoseconds), to_seconds(now)});
  tally_delays(board, delays);
  ++changes_;
}

void StatisticsTree::add(const ArrivalReport& report) {
  constexpr std::size_t most = Counters::most_unreported;
  for (const Arrivals& arrivals : report.collectives) {
    if (!is_plausible(arrivals, subtree_ + monitor_.rank())) continue;
    const auto [known, is_new] = incomplete_.try_emplace(arrivals.collective, arrivals);
    if (!is_new) known->second.merge(arrivals);
    if (known->second.ranks >= subtree_) {
      if (complete_.collectives.size() < most) complete_.collectives.push_back(known->second);
      // Every rank reports in order, so some rank has left the earlier ones out.
      incomplete_.erase(incomplete_.begin(), std::next(known));
    } else if (incomplete_.size() > most) {
      incomplete_.erase(incomplete_.begin());
    }
  }
  for (const ArrivalReport::LateMessage& message : report.messages) {
    if (message.rank >= 0 && message.rank < monitor_.size() && message.nanoseconds > 0 &&
        complete_.messages.size() < most)
      complete_.messages.push_back(message);
  }
}

RankUpdate StatisticsTree::read(int rank) const {
  const RankSlot& slot = monitor_.board().slot(rank);
  const RankCounts& counts = slot.counts;
  return {rank,
          counts.all_calls(),
          counts.all_bytes(),
          counts.waited,
          counts.waited_anywhere,
          slot.link.load(),
          slot.lateness.load()};
}

std::optional<StatisticsUpdate> StatisticsTree::update_for(int rank) {
  const auto found = neighbours_.find(rank);
  if (found == neighbours_.end()) return std::nullopt;
  TreeNeighbour& neighbour = found->second;
  constexpr std::size_t most = StatisticsUpdate::most_arrivals;
  const bool is_parent = rank == parent_;
  const std::size_t arrivals =
      is_parent ? std::max(complete_.collectives.size(), complete_.messages.size()) : 0;
  const std::int64_t now = now_nanoseconds();
  const bool is_due = now >= neighbour.next_time;
  if (arrivals < most && !(is_due && (arrivals > 0 || neighbour.changes != changes_)))
    return std::nullopt;

  StatisticsUpdate update{monitor_.rank(), monitor_.board().header().span.load(), {}, {}};
  if (is_parent)
    update.arrivals = {take_first(complete_.collectives, most),
                       take_first(complete_.messages, most)};
  if (is_due) {
    neighbour.next_time = now + update_period;
    list_changes(neighbour, !is_parent, update);
    if (update.ranks.size() < StatisticsUpdate::most_ranks) neighbour.changes = changes_;
  }
  if (arrivals == 0 && update.ranks.empty()) return std::nullopt;
  return update;
}

// What shows a rank or a link to be slow comes before mere counts.
void StatisticsTree::list_changes(TreeNeighbour& neighbour, bool is_child,
                                  StatisticsUpdate& update) const {
  const int size = monitor_.size();
  neighbour.counts.resize(size);
  neighbour.verdicts.resize(size);
  for (const bool takes_counts : {false, true}) {
    for (int step = 0; step < size && update.ranks.size() < StatisticsUpdate::most_ranks; ++step) {
      const int rank = std::exchange(neighbour.next_rank, (neighbour.next_rank + 1) % size);
      const RankUpdate own = read(rank);
      if (verdict_of(own, is_child) == neighbour.verdicts[rank] &&
          !(takes_counts && counts_of(own) != neighbour.counts[rank]))
        continue;
      neighbour.counts[rank] = counts_of(own);
      neighbour.verdicts[rank] = verdict_of(own, is_child);
      update.ranks.push_back(own);
    }
  }
}

void StatisticsTree::enter(const StatisticsUpdate& update) {
  const auto sender = neighbours_.find(update.sender);
  if (sender == neighbours_.end()) return;
  const Board& board = monitor_.board();
  const bool is_from_parent = update.sender == parent_;
  if (is_from_parent) {
    board.header().span.store(update.span);
  } else {
    add(update.arrivals);
  }
  sender->second.counts.resize(board.size());
  for (const RankUpdate& theirs : update.ranks) {
    if (theirs.rank < 0 || theirs.rank >= board.size()) continue;
    const auto rank = static_cast<int>(theirs.rank);
    RankSlot& slot = board.slot(rank);
    ++changes_;
    if (is_from_parent) slot.lateness.store(theirs.lateness);
    // A rank's counts come from its side of the tree, and never back.
    const int nearer = is_from_parent ? monitor_.rank() : update.sender;
    const bool is_below = rank >= nearer && rank < nearer + (nearer & -nearer);
    if (is_below == is_from_parent) continue;
    slot.counts.calls = theirs.calls;
    slot.counts.bytes = theirs.bytes;
    slot.counts.waited = theirs.waited;
    slot.counts.waited_anywhere = theirs.waited_anywhere;
    slot.link.store(theirs.link);
    sender->second.counts[rank] = counts_of(theirs);
  }
}

}  // namespace allfold::health

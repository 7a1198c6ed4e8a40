#include "health/wait_log.hpp"

#include <algorithm>
#include <unordered_map>

#include "health/lateness.hpp"
#include "util/clock.hpp"
#include "util/math.hpp"

namespace allfold::health {
namespace {

using EntryKind = WaitEntry::Kind;

/// Once one rank's wait is over, the others wake up and log theirs within this time.
constexpr std::int64_t time_to_log = std::chrono::nanoseconds{inspection_period}.count();

/// The entries of one log that have not been tallied.
struct NewEntries {
  explicit NewEntries(const WaitLog& log) : first(log.tallied.load()) {
    const std::uint64_t added = log.added.load();
    // The writer may be about to replace the oldest.
    constexpr std::uint64_t most = WaitLog::capacity - 64;
    has_lost_some = added - first > most;
    if (has_lost_some) first = added - most;
    entries.reserve(added - first);
    for (std::uint64_t index = first; index != added; ++index)
      entries.push_back(log.entries[index % WaitLog::capacity].load());
    // Peers wrote them, and sums of these must not overflow.
    for (WaitEntry& entry : entries)
      entry.nanoseconds = std::clamp<std::int64_t>(entry.nanoseconds, 0, std::int64_t{1} << 46U);
  }

  std::uint64_t first;
  bool has_lost_some;
  std::vector<WaitEntry> entries;
};

/// A collective for which some rank waited, and which all have left.
struct WaitedCollective {
  /// Ranks come in ascending order. Those that are skipped did not wait.
  void add(std::uint32_t key, int rank, std::int64_t waited, std::int64_t work) {
    add_prompt_ranks(key, rank);
    if (rank == next_rank) merge(Arrivals::of(key, next_rank++, waited, work));
  }
  void add_prompt_ranks(std::uint32_t key, int end) {
    const int count = end - next_rank;
    if (count <= 0) return;
    merge(Arrivals::of(key, next_rank + static_cast<int>(mix_into(key, end) % count), 0, 0, count));
    next_rank = end;
  }
  void merge(const Arrivals& more) {
    if (arrivals.ranks == 0) {
      arrivals = more;
    } else {
      arrivals.merge(more);
    }
  }

  std::int64_t time;
  Arrivals arrivals{};
  int next_rank = 0;
};
using WaitedCollectives = std::unordered_map<std::uint32_t, WaitedCollective>;

/// A rank that has ended a wait in a later collective knows that all have left the earlier ones.
void find_ended(std::span<const WaitEntry> entries, std::int64_t horizon,
                WaitedCollectives& ended) {
  const WaitEntry* latest = nullptr;
  for (std::size_t index = entries.size(); index-- > 0;) {
    const WaitEntry& entry = entries[index];
    if (entry.kind != EntryKind::wait || entry.time > horizon) continue;
    if (latest == nullptr) latest = &entry;
    if (entry.key != latest->key || latest->time < horizon - time_to_log)
      ended.try_emplace(entry.key, WaitedCollective{entry.time});
  }
}

/// Returns how many of the entries are done with.
std::size_t add_rank(std::span<const WaitEntry> entries, int rank, WaitedCollectives& ended) {
  std::size_t done = 0;
  bool is_blocked = false;
  for (std::size_t index = 0; index < entries.size();) {
    const WaitEntry& first = entries[index];
    if (first.kind == EntryKind::message) {
      ++index;
      if (!is_blocked) done = index;
      continue;
    }
    std::int64_t waited = 0;
    std::int64_t idle = 0;
    for (; index < entries.size() && entries[index].kind != EntryKind::message &&
           entries[index].key == first.key;
         ++index) {
      idle += entries[index].nanoseconds;
      if (entries[index].kind == EntryKind::wait) waited += entries[index].nanoseconds;
    }
    const auto collective = ended.find(first.key);
    is_blocked = collective == ended.end() && waited != 0;
    if (collective == ended.end()) continue;
    constexpr std::int64_t longest = std::int64_t{1} << 46U;
    collective->second.add(first.key, rank, waited, -std::min(idle, longest));
    done = index;
  }
  return done;
}

}  // namespace

void WaitLog::add(const WaitEntry& entry) {
  const std::uint64_t count = added.load();
  // A communicator that is seldom used would otherwise fill its log with others' waits.
  if (entry.kind == EntryKind::held_up && count != tallied.load()) {
    SharedValue<WaitEntry>& cell = entries[(count - 1) % capacity];
    if (WaitEntry last = cell.load(); last.kind == entry.kind && last.key == entry.key) {
      last.nanoseconds += entry.nanoseconds;
      return cell.store(last);
    }
  }
  entries[count % capacity].store(entry);
  added.store(count + 1, std::memory_order_release);
}

LoggedDelays find_delays(std::span<const WaitLog> logs, std::int64_t now) {
  const auto size = static_cast<int>(logs.size());
  std::int64_t horizon = now;
  for (const WaitLog& log : logs) {
    if (const std::int64_t until = log.complete_until.load(); until > 0)
      horizon = std::min(horizon, until);
  }
  const std::vector<NewEntries> all(logs.begin(), logs.end());
  WaitedCollectives ended;
  std::int64_t lost_until = 0;
  for (const NewEntries& log : all) {
    find_ended(log.entries, horizon, ended);
    if (log.has_lost_some) lost_until = std::max(lost_until, log.entries.front().time);
  }

  LoggedDelays found;
  for (int rank = 0; rank < size; ++rank) {
    const std::span<const WaitEntry> entries = all[rank].entries;
    const std::size_t done = add_rank(entries, rank, ended);
    found.tallied.push_back(all[rank].first + done);
    for (const WaitEntry& entry : entries.first(done)) {
      if (entry.kind == EntryKind::message && entry.key < logs.size()) {
        found.delays.push_back(
            {static_cast<int>(entry.key), to_seconds(entry.nanoseconds), to_seconds(entry.time)});
      }
    }
  }
  for (auto& [key, collective] : ended) {
    // A rank whose entry was lost would look late.
    if (lost_until != 0 && collective.time - time_to_log <= lost_until) continue;
    collective.add_prompt_ranks(key, size);
    if (const auto delay = collective.arrivals.delay(collective.time))
      found.delays.push_back(*delay);
  }
  std::ranges::sort(found.delays, {}, &Delay::time);
  return found;
}

}  // namespace allfold::health

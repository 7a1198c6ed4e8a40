#include "comm/lineage.hpp"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <map>
#include <set>

#include "bootstrap/launcher.hpp"
#include "util/process.hpp"

namespace allfold::comm {
namespace {

/// A rank's number in some job, whose id is 0 if there is none.
struct RankInJob {
  std::uint64_t job;
  std::int32_t rank;
  std::int32_t size;
};

/// What each rank tells the others.
struct RankOrigin {
  RankInJob inherited;
  std::uint64_t parent;
  std::int64_t reserved_ranks;
  /// Whether that is the communicator that was split, shrunk or grown.
  std::int32_t is_direct;
  std::int32_t device;
  RankInJob launched;
  /// Tells that job from more others, but the ranks may differ in it.
  std::uint64_t launch_id;
};

using HostName = decltype(health::RankIdentity::host_name);

using Offers = Guarded<std::vector<std::weak_ptr<const Ancestor>>>;

struct ProcessClock {
  const std::shared_ptr<health::WaitClock> clock = std::make_shared<health::WaitClock>();
};

/// The oldest of the largest.
std::optional<Ancestor> best_offer() {
  auto& [mutex, offers] = per_process<Offers>();
  const std::lock_guard lock(mutex);
  std::erase_if(offers, [](const auto& each) { return each.expired(); });
  std::optional<Ancestor> best;
  for (const auto& each : offers) {
    if (const auto offer = each.lock(); offer && (!best || offer->size > best->size)) best = *offer;
  }
  return best;
}

std::shared_ptr<const Ancestor> make_offer(health::Monitor& monitor) {
  auto offer = std::make_shared<const Ancestor>(Ancestor::of(monitor));
  auto& [mutex, offers] = per_process<Offers>();
  const std::lock_guard lock(mutex);
  offers.push_back(offer);
  return offer;
}

void add_launch(RankOrigin& origin) try {
  const std::optional<bootstrap::LaunchedJob> job = bootstrap::find_job();
  if (!job) return;
  const std::string name = job->id ? job->id->hex() : job->name;
  origin.launched = {bootstrap::keyed_hash({}, name), job->launch.rank, job->launch.size};
  origin.launch_id = bootstrap::keyed_hash({}, concat(name, job->scheduler_job, job->head));
} catch (const InvalidArgumentError&) {
  // A communicator from a unique id needs no launcher.
}

std::string host_name(const Settings& settings) {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return settings.host_id.empty() ? name.data() : concat(name.data(), "/", settings.host_id);
}

/// Nothing unless all are in one job, and differ in their numbers there.
std::optional<std::vector<int>> ranks_in(std::span<const RankOrigin> all,
                                         RankInJob RankOrigin::*which) {
  std::vector<int> ranks;
  for (const RankOrigin& each : all) {
    if ((each.*which).job == 0 || (each.*which).job != (all[0].*which).job) return std::nullopt;
    ranks.push_back((each.*which).rank);
  }
  std::vector<int> sorted = ranks;
  std::ranges::sort(sorted);
  if (std::ranges::adjacent_find(sorted) != sorted.end()) return std::nullopt;
  return ranks;
}

/// The ranks that `grow` adds get the lowest free numbers, such as those of the ranks they replace.
std::vector<int> ranks_from_parent(std::span<const RankOrigin> all) {
  std::set<int> taken;
  const bool has_grown = std::ranges::count(all, 0, &RankOrigin::is_direct) > 0;
  for (const RankOrigin& each : all) {
    if (has_grown && each.is_direct != 0) taken.insert(each.inherited.rank);
  }
  std::vector<int> ranks;
  for (auto next = static_cast<int>(all[0].reserved_ranks); const RankOrigin& each : all) {
    while (taken.contains(next)) ++next;
    ranks.push_back(each.is_direct != 0 ? each.inherited.rank : next++);
  }
  return ranks;
}

struct PlaceInJob {
  std::uint64_t job;
  std::uint64_t parent;
  /// Empty if they are the communicator's own.
  std::vector<int> global_ranks;
  bool is_whole_job;
};

PlaceInJob find_place(std::span<const RankOrigin> all, std::uint64_t id) {
  const RankOrigin& first = all[0];
  if (first.is_direct != 0)
    return {first.inherited.job, first.parent, ranks_from_parent(all), false};
  if (auto ranks = ranks_in(all, &RankOrigin::inherited)) {
    const bool have_one_parent =
        std::ranges::count(all, first.parent, &RankOrigin::parent) == std::ssize(all);
    return {first.inherited.job, have_one_parent ? first.parent : 0, std::move(*ranks),
            !have_one_parent && first.launched.size == std::ssize(all)};
  }
  if (auto ranks = ranks_in(all, &RankOrigin::launched))
    return {first.launch_id, 0, std::move(*ranks), first.launched.size == std::ssize(all)};
  return {id, 0, {}, true};
}

/// As in `RankIdentity`, for a communicator that is not its whole job.
std::int64_t reserved_ranks(std::span<const RankOrigin> all) {
  const RankOrigin& first = all[0];
  const int around = std::max(first.inherited.size, first.launched.size);
  if (first.is_direct != 0 || around <= std::ssize(all)) return first.reserved_ranks;
  return std::max<std::int64_t>(first.reserved_ranks, around);
}

}  // namespace

Ancestor Ancestor::of(health::Monitor& monitor) {
  return {monitor.id(), monitor.size(), monitor.board().slot(monitor.rank()).identity.load(),
          monitor.counters().clock()};
}

Lineage find_lineage(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                     const std::optional<Ancestor>& parent, std::string_view name,
                     const Settings& settings) {
  const health::Board& board = monitor.board();
  const int rank = monitor.rank();
  const std::vector<std::uint64_t>& processes = bootstrap.processes();
  const bool is_alone = std::ranges::count(processes, processes[rank]) == 1;
  RankOrigin own{};
  if (const auto from = parent || !is_alone ? parent : best_offer()) {
    own.inherited = {from->identity.job, from->identity.global_rank, from->size};
    own.parent = from->id;
    own.reserved_ranks = from->identity.reserved_ranks;
  }
  own.is_direct = parent ? 1 : 0;
  own.device = board.slot(rank).device;
  if (!parent) add_launch(own);
  const std::vector<RankOrigin> all = bootstrap.all_gather(own);
  // On one host, each rank posts its own.
  const HostName own_host = HostName::of(host_name(settings));
  const auto host_names =
      board.is_replica() ? bootstrap.all_gather(own_host) : std::vector<HostName>{};

  const PlaceInJob place = find_place(all, monitor.id());
  const std::int64_t reserved = place.is_whole_job ? 0 : reserved_ranks(all);
  std::map<std::uint64_t, int> hosts;
  int sharers = 0;
  for (int each = 0; each < monitor.size(); ++each) {
    const auto host =
        hosts.try_emplace(board.is_replica() ? bootstrap.hosts()[each] : 0, hosts.size());
    sharers += processes[each] == processes[rank] && all[each].device == own.device ? 1 : 0;
    if (each != rank && !board.is_replica()) continue;
    board.slot(each).identity.store(
        {place.job, place.parent, place.global_ranks.empty() ? each : place.global_ranks[each],
         host.first->second, reserved, each == rank ? own_host : host_names[each]});
  }
  // Ranks that share a process and a device are threads, of which each has its own waits.
  monitor.counters().share_clock(parent         ? parent->clock
                                 : sharers == 1 ? per_process<ProcessClock>().clock
                                                : std::make_shared<health::WaitClock>());
  std::string default_name = place.is_whole_job ? "world" : to_hex(monitor.id());
  const bool has_grown = all.front().is_direct != 0 && all.back().is_direct == 0;
  if (has_grown) default_name = bootstrap.all_gather(health::GroupName::of(name)).front().str();
  return {std::move(default_name), is_alone ? make_offer(monitor) : nullptr};
}

}  // namespace allfold::comm

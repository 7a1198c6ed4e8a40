#include <algorithm>

#include "allfold/system.hpp"
#include "bench/settings.hpp"
#include "util/text.hpp"

namespace allfold::bench {
namespace {

/// Each message of a `sendrecv` counts as one.
constexpr std::size_t most_measurements = 1 << 20;
constexpr double most_bytes_in_a_batch = 0x1p56;

void check_rank(const std::string& option, int rank, int ranks) {
  if (rank < ranks) return;
  throw Refusal(concat(option, ": there is no rank ", rank, " among ", ranks, " ranks"));
}

/// The forms of a call that differ in more than size and placement.
std::vector<Work> variants(Work work, const BenchSettings& settings) {
  if (work.collective == WorkKind::barrier) return {work};
  if (work.collective == WorkKind::sendrecv && settings.pair_lists.empty()) {
    throw Refusal("sendrecv needs --pairs");
  }
  std::vector<Work> all;
  for (const DataType type : settings.types) {
    work.type = type;
    if (reduces(work.collective)) {
      for (const Op op : settings.ops) {
        work.op = op;
        if (supports(type, op)) all.push_back(work);
      }
    } else if (work.collective == WorkKind::sendrecv) {
      for (const auto& pairs : settings.pair_lists) {
        work.pairs = pairs;
        all.push_back(work);
      }
    } else {
      all.push_back(work);
    }
  }
  if (all.empty()) throw Refusal(concat("--op: ", work.op, " is not defined on ", work.type));
  return all;
}

/// Rounds each size down to whole elements, and drops those that leave none or nothing new.
Series at_each_size(Work work, const std::vector<std::size_t>& sizes) {
  if (work.collective == WorkKind::barrier) return {work};
  work.count = 1;
  const std::size_t least = work.bytes();
  Series series;
  for (const std::size_t size : sizes) {
    work.count = size / least;
    if (work.count > 0 && (series.empty() || series.back().count != work.count)) {
      series.push_back(work);
    }
  }
  if (series.empty()) {
    throw Refusal(
        concat(work.collective, " of ", work.type, " needs a size of at least ", least, " bytes"));
  }
  return series;
}

void check_batch(const Work& work, const BenchSettings& settings) {
  const double bytes = static_cast<double>(work.piece_bytes()) *
                       static_cast<double>(work.width() * std::max(settings.calls, 1));
  if (bytes > most_bytes_in_a_batch)
    throw Refusal("the buffers of one batch would be larger than 64 PiB: lower -e or --iters");
}

std::vector<bool> placements(WorkKind collective, InPlaceMode placement) {
  if (!has_in_place_form(collective) || placement == InPlaceMode::out_of_place) return {false};
  if (placement == InPlaceMode::in_place) return {true};
  return {false, true};
}

}  // namespace

bool spans_hosts(const BenchSettings& settings) {
  return std::ranges::adjacent_find(settings.hosts, std::not_equal_to{}) != settings.hosts.end();
}

int local_rank(const BenchSettings& settings, int rank) {
  const std::vector<int>& hosts = settings.hosts;
  if (hosts.empty() || settings.simulates_hosts) return rank;
  return static_cast<int>(std::count(hosts.begin(), hosts.begin() + rank, hosts[rank]));
}

int ranks_per_machine(const BenchSettings& settings, int ranks) {
  int most = 0;
  for (int rank = 0; rank < ranks; ++rank) most = std::max(most, local_rank(settings, rank) + 1);
  return most;
}

int ranks_per_gpu(const BenchSettings& settings, int ranks) {
  const int gpus = settings.gpu >= 0 ? 1 : std::max(gpu_count(), 1);
  return (ranks_per_machine(settings, ranks) + gpus - 1) / gpus;
}

std::vector<Series> plan(const BenchSettings& settings, int ranks) {
  if (!settings.hosts.empty() && std::ssize(settings.hosts) != ranks)
    throw Refusal(concat("--host-of-rank needs a host for each of ", ranks, " ranks"));
  check_rank("--root", settings.root, ranks);
  for (const auto& pairs : settings.pair_lists) {
    for (const RankPair& pair : pairs) check_rank("--pairs", std::max(pair.from, pair.to), ranks);
  }
  std::vector<Series> all;
  std::size_t measurements = 0;
  for (const WorkKind collective : settings.collectives) {
    const Work call{.collective = collective, .ranks = ranks, .root = settings.root, .pairs = {}};
    for (Work& work : variants(call, settings)) {
      for (const bool in_place : placements(collective, settings.placement)) {
        work.in_place = in_place;
        const Series& series = all.emplace_back(at_each_size(work, settings.sizes));
        check_batch(std::ranges::max(series, {}, &Work::count), settings);
        measurements += series.size() * std::max<std::size_t>(work.pairs.size(), 1);
        if (measurements <= most_measurements) continue;
        throw Refusal(concat("that is more than ", most_measurements,
                             " measurements: ask for fewer sizes, types, operators or pairs"));
      }
    }
  }
  return all;
}

}  // namespace allfold::bench

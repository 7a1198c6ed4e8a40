// Which ranks and links hold a communicator up. docs/debugging.md explains the figures.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "allfold/export.hpp"

namespace allfold {

struct RankStatistics {
  /// The rank's own calls, replays of graphs included, and the length of each one's longer buffer.
  std::uint64_t calls = 0;
  std::uint64_t bytes = 0;
  /// How long it has waited in them.
  double waiting_seconds = 0;
  /// How often it has kept the others waiting, and for how long. A rank that comes late only
  /// because it was held up in another communicator is not counted.
  std::uint64_t arrived_last = 0;
  double late_seconds = 0;
  /// If it is a straggler, the share of recent time for which the others waited for it. Else 0.
  double slowdown = 0;
};

/// The network from one host to another. Hosts are numbered as by `Communicator::host_of`.
struct LinkStatistics {
  int from_host = 0;
  int to_host = 0;
  std::uint64_t bytes = 0;
  /// How long a rank has waited for data that had already been sent.
  double waiting_seconds = 0;
  bool is_slow = false;
};

struct Statistics {
  std::vector<RankStatistics> ranks;
  /// The ranks that have a `slowdown`, the worst first.
  std::vector<int> stragglers;
  /// For each rank, the link on which it has waited longest. The longest wait comes first.
  std::vector<LinkStatistics> links;
};

/// One call in which `rank` kept the others waiting.
struct Delay {
  int rank = 0;
  double seconds = 0;
  /// When that was, in seconds on any one clock.
  double time = 0;
};

/// Each rank's `slowdown` over the whole of `delays`, which are in the order of their times.
ALLFOLD_API std::vector<double> find_slowdowns(int size, std::span<const Delay> delays);

}  // namespace allfold

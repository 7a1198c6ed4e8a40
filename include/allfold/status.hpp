// A look inside running jobs, from outside them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "allfold/export.hpp"
#include "allfold/statistics.hpp"

namespace allfold {

struct CallRecord {
  std::uint64_t number = 0;
  std::string description;  ///< Such as "all_reduce(1000 × float32, sum)".
};

struct RankStatus {
  int rank = 0;
  int global_rank = 0;
  int host = 0;  ///< As `Communicator::host_of`.
  std::string host_name;
  /// As the rank's own process sees it, on whichever host.
  int own_pid = 0;
  int pid = 0;         ///< As this process sees it; 0 if that is not known.
  std::string device;  ///< "cpu" or "cuda:0".
  /// "running" (outside a wait), "waiting", "stopped", "left", "dead" or "remote" (on another
  /// host).
  std::string state;
  std::optional<CallRecord> waiting_in;
  double waited_seconds = 0;
  std::vector<int> waiting_for;
  std::vector<CallRecord> last_calls;  ///< Oldest first.
};

struct JobStatus {
  std::string name;   ///< Tells communicators apart; it does not admit anyone.
  std::string error;  ///< The first failure's message, or empty.
  std::vector<RankStatus> ranks;
  std::string group;   ///< As `Communicator::name`.
  std::string parent;  ///< The `name` of the communicator that it came from, or empty.
  std::string job;     ///< The same for all communicators whose global ranks are numbered alike.
  /// Whether a rank has made or captured a call that moves data, or a barrier.
  bool is_used = false;
  Statistics statistics;
};

/// One entry for each live communicator on this host whose processes this user may inspect.
/// It needs no help from them, so it works on stopped ranks too.
ALLFOLD_API std::vector<JobStatus> live_jobs();

}  // namespace allfold

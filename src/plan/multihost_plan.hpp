// How a communicator that spans hosts runs a call. It depends only on what all ranks agree on.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "allfold/options.hpp"
#include "core/call.hpp"
#include "core/tuning.hpp"
#include "plan/schedule.hpp"

namespace allfold::plan {

/// Which ranks share a host. Hosts are numbered in the order of their first ranks.
class Hosts {
 public:
  /// Ranks with equal keys share a host.
  explicit Hosts(std::span<const std::uint64_t> keys);

  [[nodiscard]] int ranks() const { return static_cast<int>(host_of_.size()); }
  [[nodiscard]] int count() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] int of(int rank) const { return host_of_[rank]; }
  [[nodiscard]] const std::vector<int>& members(int host) const { return members_[host]; }
  [[nodiscard]] bool together(int first_rank, int ranks) const {
    return first_rank + ranks <= run_ends_[first_rank];
  }

 private:
  std::vector<int> host_of_;
  /// For each rank, the next one that is on another host.
  std::vector<int> run_ends_;
  std::vector<std::vector<int>> members_;
};

struct MultihostTopology {
  Hosts hosts;
  /// The callers' buffers are on GPUs, so only copies may touch them.
  bool staged = false;
  Algorithm forced = Algorithm::automatic;
  Thresholds thresholds{};
};

/// A call is cut into chunks, which need no order among them.
struct MultihostPlan {
  Algorithm algorithm = Algorithm::one_shot;
  /// Elements of each piece in a chunk.
  std::size_t step = 0;
  std::size_t chunks = 1;
};

/// Throws InvalidArgumentError for a protocol that the network lacks.
void check_forced_across_hosts(Protocol forced);

MultihostPlan plan_across_hosts(const Call& call, const MultihostTopology& topology);

Schedule schedule_chunk(const Call& call, const MultihostTopology& topology,
                        const MultihostPlan& plan, int rank, std::size_t chunk);

}  // namespace allfold::plan

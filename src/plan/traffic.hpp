// What a call across hosts puts on the network, counted from its schedules.
#pragma once

#include <vector>

#include "plan/multihost_plan.hpp"

namespace allfold::plan {

struct HostTraffic {
  std::size_t bytes_sent = 0;
  std::size_t bytes_received = 0;
  std::size_t messages_sent = 0;
  /// The most of any of its ranks: steps in a chunk that use the network, and ranks on other hosts
  /// that it deals with.
  std::size_t steps = 0;
  std::size_t peers = 0;
};

/// For an even collective, by host.
std::vector<HostTraffic> count_traffic(const Call& call, const MultihostTopology& topology);

}  // namespace allfold::plan

// What `allfold plan` says of a call across hosts.
#pragma once

#include <string>
#include <string_view>

#include "core/call.hpp"
#include "core/settings.hpp"
#include "plan/hosts.hpp"

namespace allfold::planner {

struct AssumedCluster {
  plan::Hosts hosts;
  /// "cpu", or how each host's ranks are placed on its GPUs, as `peers_of` takes it.
  std::string_view placement;
  bool uses_rdma = false;
};

/// JSON with the plan, each host's traffic, and what `rank` does in the first chunk.
std::string across_hosts(const Call& call, const AssumedCluster& cluster, int rank,
                         const Settings& settings);

}  // namespace allfold::planner

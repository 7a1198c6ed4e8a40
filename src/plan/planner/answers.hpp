// The JSON objects that `allfold plan` shows.
#pragma once

#include <string>
#include <string_view>

#include "core/call.hpp"
#include "core/settings.hpp"
#include "plan/multihost_plan.hpp"

namespace allfold::planner {

/// Each host's traffic, and the steps of `rank` in the first chunk.
std::string across_hosts(const Call& call, const plan::Hosts& hosts, int rank,
                         const Settings& settings);

/// The selector's choice and its reason, for ranks on the H100s of one host. `placement` is
/// multicast, nvlink, pcie, mps, time_sliced, threads or thread_graphs. With `registered`, every
/// rank has registered its buffers. They are aligned, and not in place.
std::string on_gpus(const Call& call, int ranks, std::string_view placement, bool registered,
                    const Settings& settings);

}  // namespace allfold::planner

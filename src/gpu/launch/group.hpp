#pragma once

#include <vector>

#include "gpu/launch/request.hpp"

namespace allfold::gpu {

LaunchRequest make_request(GpuRank& rank, const Call& call);

/// Puts a thread's calls, in issue order, on their streams. Those with partners in the same launch
/// group return only once these have come.
void submit_requests(std::vector<LaunchRequest> requests);

}  // namespace allfold::gpu

// What goes before and after a batch of calls, if they are traced or checked for NaN and infinity.
#pragma once

#include <span>

#include "gpu/launch/request.hpp"

namespace allfold::gpu {

bool is_observed(std::span<const LaunchRequest> requests);
void launch_before(Launcher& launcher, std::span<const LaunchRequest> requests);
void launch_after(Launcher& launcher, std::span<const LaunchRequest> requests);

}  // namespace allfold::gpu

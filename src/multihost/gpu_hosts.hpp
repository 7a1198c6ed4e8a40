// The other hosts, as a rank on a GPU sees them.
#pragma once

#include "bootstrap/bootstrap.hpp"
#include "core/settings.hpp"
#include "gpu/runtime/remote_hosts.hpp"
#include "health/monitor.hpp"

namespace allfold::multihost {

/// Collective. `monitor` is a replica, and outlives the result.
std::unique_ptr<gpu::RemoteHosts> make_remote_hosts(bootstrap::Bootstrap& bootstrap,
                                                    health::Monitor& monitor,
                                                    const Options& options,
                                                    const Settings& settings);

}  // namespace allfold::multihost

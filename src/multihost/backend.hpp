// The back end for CPU ranks on several hosts, as the API sees it.
#pragma once

#include "bootstrap/bootstrap.hpp"
#include "core/backend.hpp"
#include "core/settings.hpp"
#include "cpu/buffer_check.hpp"
#include "health/monitor.hpp"

namespace allfold::multihost {

/// Collective. `monitor` is a replica, and outlives the result.
std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      cpu::FindGpu find_gpu);

}  // namespace allfold::multihost

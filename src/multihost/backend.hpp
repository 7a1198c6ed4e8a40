// The back end for several hosts as the API sees it.
#pragma once

#include "bootstrap/bootstrap.hpp"
#include "core/backend.hpp"
#include "core/reducer.hpp"
#include "core/settings.hpp"
#include "health/monitor.hpp"

namespace allfold::multihost {

/// Collective. `monitor` is a replica, and outlives the result.
std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      std::unique_ptr<Reducer> reducer);

}  // namespace allfold::multihost

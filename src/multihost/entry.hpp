// Communicators that span hosts, as the API sees them.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "bootstrap/guest.hpp"
#include "bootstrap/venue.hpp"
#include "core/backend.hpp"
#include "core/stager.hpp"
#include "health/shrink.hpp"
#include "health/split.hpp"

namespace allfold::multihost {

/// Collective. `monitor` is a replica, and outlives the result.
std::unique_ptr<Backend> make_backend(bootstrap::Guest& guest, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      std::unique_ptr<Stager> stager);

}  // namespace allfold::multihost

// Joining the job that a launcher has started.
#pragma once

#include <functional>

#include "bootstrap/launcher.hpp"
#include "comm/state.hpp"
#include "core/settings.hpp"

namespace allfold::comm {

/// What sets a communicator up as this process's rank. Throws at once if that cannot be done
/// safely.
std::function<void(CommunicatorState&)> prepare_to_join(bootstrap::LaunchedJob job,
                                                        const Settings& settings);
/// The same for a rank that was given an id, which may only stand for an address.
std::function<void(CommunicatorState&)> prepare_to_join(const UniqueId& id, int size, int rank);

}  // namespace allfold::comm

// Sets up the transports of a communicator that spans hosts.
#pragma once

#include "bootstrap/bootstrap.hpp"
#include "health/gossip.hpp"
#include "multihost/scheduled_call.hpp"

namespace allfold::multihost {

/// Collective.
MultihostContext make_context(bootstrap::Bootstrap& bootstrap, const health::PeerTable& peers,
                              health::Monitor& monitor, const Options& options,
                              const Settings& settings, std::unique_ptr<Reducer> reducer);

}  // namespace allfold::multihost

// The steps of set-up across hosts. Each is collective.
#pragma once

#include "bootstrap/client.hpp"
#include "health/roster.hpp"
#include "multihost/scheduled_call.hpp"

namespace allfold::multihost {

health::Roster make_roster(bootstrap::Client& guest, std::uint64_t nonce, std::uint16_t port,
                           Device device, const Settings& settings);

MultihostContext make_context(bootstrap::Client& guest, const health::Roster& roster,
                              health::Monitor& monitor, const Options& options,
                              const Settings& settings, std::unique_ptr<Reducer> reducer);

}  // namespace allfold::multihost

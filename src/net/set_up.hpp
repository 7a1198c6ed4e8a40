// The steps of set-up across hosts. Each is collective.
#pragma once

#include "net/guest.hpp"
#include "net/job.hpp"
#include "net/roster.hpp"

namespace allfold::net {

Roster make_roster(Guest& guest, std::uint64_t nonce, std::uint16_t port, Device device,
                   const Settings& settings);

Workshop make_workshop(Guest& guest, const Roster& roster, control::Session& session,
                       const Options& options, const Settings& settings,
                       std::unique_ptr<Stager> stager);

}  // namespace allfold::net

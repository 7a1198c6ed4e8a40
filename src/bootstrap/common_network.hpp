// Hosts with several interfaces may reach the bootstrap server over different networks, which need
// not reach each other. So the ranks look for a network that all hosts share.
#pragma once

#include "bootstrap/bootstrap.hpp"

namespace allfold::bootstrap {

/// Collective. The address that the other ranks are to use for this one. This process listens on
/// `port`. Throws InvalidArgumentError if the settings leave it no way to other hosts.
Address choose_address(Bootstrap& bootstrap, std::uint16_t port, const Settings& settings);

}  // namespace allfold::bootstrap

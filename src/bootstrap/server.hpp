// The office at which the ranks of one communicator meet during set-up. `Client` is its client.
#pragma once

#include <cstdint>

#include "allfold/unique_id.hpp"
#include "core/settings.hpp"

namespace allfold::bootstrap {

/// Opens it in this process, on `port` or any, and returns the port.
std::uint16_t start_server(const UniqueId& id, std::uint16_t port, const Settings& settings);

/// All holders of the id arrive at the same port. The kernel hands out none of these by itself.
std::uint16_t port_for(const UniqueId& id);

/// Whether the settings keep all traffic on the loopback interface.
bool is_loopback_only(const Settings& settings);

}  // namespace allfold::bootstrap

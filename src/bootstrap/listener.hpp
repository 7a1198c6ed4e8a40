// A process's TCP ports. One thread runs the handshake on them and serves their handlers. The
// thread and the ports last only while there is a handler.
#pragma once

#include <memory>

#include "bootstrap/handshake.hpp"

namespace allfold::bootstrap {

/// Returns the port. If `port` is 0, that is one which the process's handlers share, and its
/// number selects the same one again.
std::uint16_t add_handler(const UniqueId& id, std::shared_ptr<ConnectionHandler> handler,
                          std::uint16_t port, bool loopback_only);

/// Does nothing if this process has none for the id.
void remove_handler(const UniqueId& id);

}  // namespace allfold::bootstrap

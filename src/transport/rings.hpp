// The channels between the ranks of one host: rings in shared memory.
#pragma once

#include <memory>
#include <vector>

#include "bootstrap/rendezvous.hpp"
#include "transport/wires.hpp"

namespace allfold::transport {

/// Collective among `members`, which are the rendezvous's ranks by their numbers in the
/// communicator.
std::unique_ptr<Wires> make_rings(bootstrap::Rendezvous& rendezvous,
                                  const std::vector<int>& members);

}  // namespace allfold::transport

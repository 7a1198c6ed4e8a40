// The channels between the ranks of one host: rings in shared memory.
#pragma once

#include <memory>
#include <vector>

#include "control/rendezvous.hpp"
#include "net/wires.hpp"

namespace allfold::net {

/// Collective among `members`, which are the rendezvous's ranks by their numbers in the
/// communicator.
std::unique_ptr<Wires> make_rings(control::Rendezvous& rendezvous, const std::vector<int>& members);

}  // namespace allfold::net

// The channels between the ranks of one host: rings in shared memory.
#pragma once

#include <memory>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "transport/wires.hpp"

namespace allfold::transport {

/// Collective among `members`, which are the bootstrap's ranks by their numbers in the
/// communicator.
std::unique_ptr<Wires> make_rings(bootstrap::Bootstrap& bootstrap, const std::vector<int>& members);

}  // namespace allfold::transport

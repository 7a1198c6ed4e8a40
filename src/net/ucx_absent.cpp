#include "allfold/error.hpp"
#include "net/network.hpp"

namespace allfold::net {

std::unique_ptr<Network> make_network(int /*rank*/, std::uint64_t /*token*/,
                                      const Devices& /*devices*/, const Settings& /*settings*/) {
  throw ResourceError(
      "ranks on several hosts need UCX, and this Allfold was built without it: install libucx-dev "
      "(Debian, Ubuntu) or ucx (conda-forge), then build Allfold again");
}

}  // namespace allfold::net

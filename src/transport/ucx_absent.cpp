// The entry points of a build without UCX.
#include "allfold/error.hpp"
#include "transport/transport.hpp"

namespace allfold::transport {
namespace {

[[noreturn]] void refuse_without_ucx() {
  throw ResourceError(
      "ranks on several hosts need UCX, and this Allfold was built without it: install libucx-dev "
      "(Debian, Ubuntu) or ucx (conda-forge), then build Allfold again");
}

}  // namespace

bool built() { return false; }

void answer_peers() {}

UcxInfo describe_ucx() { refuse_without_ucx(); }

std::unique_ptr<NetworkTransport> make_network_transport(
    bootstrap::Bootstrap& /*bootstrap*/, const bootstrap::Address& /*address*/, bool /*any_ipv4*/,
    const Settings& /*settings*/, const std::string& /*gpu_bus_id*/, int /*connection*/) {
  refuse_without_ucx();
}

}  // namespace allfold::transport

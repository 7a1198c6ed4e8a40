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

UcxInfo describe_ucx() { refuse_without_ucx(); }

std::unique_ptr<NetworkTransport> make_network_transport(int /*rank*/, std::uint64_t /*token*/,
                                                         const bootstrap::Devices& /*devices*/,
                                                         const Settings& /*settings*/) {
  refuse_without_ucx();
}

}  // namespace allfold::transport

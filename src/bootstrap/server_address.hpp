// The host at which the TCP server of a launcher's job runs.
#pragma once

#include "bootstrap/identity.hpp"
#include "bootstrap/launcher.hpp"
#include "core/settings.hpp"

namespace allfold::bootstrap {

struct HostAndPort {
  std::string host;
  /// 0 unless the user chose one.
  std::uint16_t port;
};
/// What ALLFOLD_ADDRESS says, or else the launcher.
HostAndPort head_of(const LaunchedJob& job, const Settings& settings);

struct HeadNode {
  std::vector<Address> addresses;
  /// 0 unless the user chose one.
  std::uint16_t port;
  /// Whether it is this rank's host.
  bool is_here;
  /// Whether this rank starts the server.
  bool serves;
};
/// `addresses` are those of `head_of`. Throws InvalidArgumentError if the ranks cannot connect
/// there.
HeadNode find_head(const LaunchedJob& job, const Settings& settings,
                   std::vector<Address> addresses);

}  // namespace allfold::bootstrap

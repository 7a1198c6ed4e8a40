// The network interfaces and RDMA devices that the settings allow.
#pragma once

#include <string>
#include <vector>

#include "base/settings.hpp"
#include "net/address.hpp"

namespace allfold::net {

struct AllowedInterfaces {
  [[nodiscard]] bool is_loopback_only() const;

  /// The best first. If the settings leave none, these are all that the host has, so that its ranks
  /// can still tell the others why they fail.
  std::vector<Interface> interfaces;
  /// The variable that chose them, with its value; empty if none did.
  std::string variable;
  /// Why the settings leave none, if that is so.
  std::string problem;
};

/// ALLFOLD_INTERFACE decides, and it throws InvalidArgumentError if that leaves none. Without it,
/// the first of NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME that leaves any does.
AllowedInterfaces allowed_interfaces(const Settings& settings,
                                     const std::vector<Interface>& all = interfaces());

/// Such as "mlx5_0:1", with the port.
std::vector<std::string> allowed_rdma_devices(const Settings& settings,
                                              const std::string& folder = "/sys/class/infiniband");

/// What carries a rank's data to other hosts.
struct Devices {
  std::string interface;
  /// Whether to use the interface's IPv6 address even if it has an IPv4 one.
  bool prefers_ipv6 = false;
  std::vector<std::string> rdma;
};

}  // namespace allfold::net

// The network interfaces and RDMA devices that the settings allow.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bootstrap/address.hpp"
#include "core/settings.hpp"

namespace allfold::bootstrap {

struct AllowedInterfaces {
  [[nodiscard]] bool is_loopback_only() const;

  /// The best first. If the settings leave none, these are all that the host has, so that its ranks
  /// can still tell the others why they fail.
  std::vector<Interface> interfaces;
  /// The variable that chose them, with its value; empty if none did.
  std::string variable;
  /// Why the settings leave none, if that is so.
  std::string problem;
  /// Whether the first is better than the one over which the ranks reached the server.
  bool prefers_first = false;
};

/// The libraries under whose names Allfold is used.
struct StandIns {
  bool nccl = false;
  bool gloo = false;
};
StandIns stand_ins();

/// ALLFOLD_INTERFACE decides, and it throws InvalidArgumentError if that leaves none. Without it,
/// NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME does, whichever leads to other hosts. Under the name of
/// one library, the other's variable by itself is only a preference.
AllowedInterfaces allowed_interfaces(const Settings& settings,
                                     const std::vector<Interface>& all = interfaces(),
                                     StandIns names = stand_ins());

/// Whether a variable that restricts the interfaces allows this one; nothing if none restricts
/// them.
std::optional<bool> is_named_by(const Settings& settings, const std::string& interface);

/// Whether the settings keep all traffic on the loopback interface.
bool is_loopback_only(const Settings& settings);

/// "eth0" for "eth0:1", which is another address of it.
std::string device_of(const Interface& interface);
/// UCX uses no other interfaces.
bool is_listed_in_sysfs(const std::string& device);
/// Where UCX listens if it is given the device of `interface`. It cannot be given an address, and
/// takes the device's first of that family.
std::optional<Address> ucx_address_on(const Interface& interface,
                                      const std::vector<Interface>& all);

/// Such as "mlx5_0:1", with the port. UCX_NET_DEVICES decides, or else NCCL's variables.
std::vector<std::string> allowed_rdma_devices(const Settings& settings,
                                              const std::string& folder = "/sys/class/infiniband");

}  // namespace allfold::bootstrap

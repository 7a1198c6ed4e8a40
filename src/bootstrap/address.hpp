// Addresses, and this host's network interfaces.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <vector>

#include "bootstrap/identity.hpp"

namespace allfold::bootstrap {

inline constexpr Address loopback{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 127, 0, 0, 1};

bool is_ipv4(const Address& address);
bool is_loopback(const Address& address);
std::string format_address(const Address& address);
/// "10.0.0.1 and fd00::1"
std::string format_address(const std::vector<Address>& addresses, const char* separator = " and ");

/// A TCP address and port, or the name of a Unix socket, as the system takes them.
struct SocketAddress {
  SocketAddress() = default;
  SocketAddress(const Address& address, std::uint16_t port);
  /// The name is abstract: it belongs to the network namespace, appears in no file system, and
  /// vanishes with its owner.
  SocketAddress(const std::string& name, bool own_user_only);

  [[nodiscard]] sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  [[nodiscard]] bool is_local() const { return storage.ss_family == AF_UNIX; }
  [[nodiscard]] Address address() const;
  [[nodiscard]] std::uint16_t port() const;

  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  /// For a Unix socket: connections with another user's processes are dropped, at both ends.
  bool own_user_only = false;
};

inline SocketAddress local_address_of(const UniqueId& id) {
  return {socket_name(id), admits_own_user_only(id)};
}

struct Interface {
  std::string name;
  Address address;
  /// Whether it has a carrier, and the address is not a tentative IPv6 one.
  bool is_running = true;
};

/// Which NCCL prefers.
inline bool is_infiniband(const Interface& interface) { return interface.name.starts_with("ib"); }

/// One entry for each address of this host. Those that other hosts are likeliest to reach come
/// first.
std::vector<Interface> interfaces();

bool has_address(const std::vector<Interface>& interfaces, const Address& address);
bool includes_this_host(const std::vector<Address>& addresses);

/// Whether it means loopback on every host. A host's own name may do so on that host alone.
bool names_loopback(const std::string& name);

/// Whether one of the names is known to be this host's without asking a name server.
bool names_this_host(const std::string& names);

/// For names or addresses with commas between them. Those that do not resolve are left out, as are
/// all names if `numeric_only`, which never waits.
std::vector<Address> resolve(const std::string& names, bool numeric_only = false);

}  // namespace allfold::bootstrap

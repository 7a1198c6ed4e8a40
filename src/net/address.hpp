// This host's place on the network.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <vector>

#include "control/identity.hpp"

namespace allfold::net {

using control::Address;

inline constexpr Address loopback{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 127, 0, 0, 1};

bool is_ipv4(const Address& address);
bool is_loopback(const Address& address);
std::string spell(const Address& address);

/// An address and a port as the system takes them.
struct SocketAddress {
  SocketAddress() = default;
  SocketAddress(const Address& address, std::uint16_t port);

  [[nodiscard]] sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  [[nodiscard]] Address address() const;
  [[nodiscard]] std::uint16_t port() const;

  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
};

struct Interface {
  std::string name;
  Address address;
};

/// The addresses of the interface called `wanted`, in any case, or of all if that is empty. Those
/// that other hosts are likeliest to reach come first. Throws InvalidArgumentError if it has none.
std::vector<Interface> interfaces(const std::string& wanted = {});

/// For names or addresses with commas between them. Those that do not resolve are left out.
std::vector<Address> resolve(const std::string& names);

/// Equal for processes in one network namespace of one running kernel. Never 0.
std::uint64_t machine_key();

}  // namespace allfold::net

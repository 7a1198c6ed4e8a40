#include "bootstrap/address.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/if_addr.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <memory>
#include <sstream>

#include "allfold/error.hpp"
#include "util/posix.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

constexpr std::size_t ipv4_at = 12;

Address address_of(const sockaddr& socket) {
  Address address = loopback;
  if (socket.sa_family == AF_INET) {
    std::memcpy(&address[ipv4_at], &reinterpret_cast<const sockaddr_in&>(socket).sin_addr, 4);
  } else {
    std::memcpy(address.data(), &reinterpret_cast<const sockaddr_in6&>(socket).sin6_addr, 16);
  }
  return address;
}

/// A link-local IPv6 address means nothing without the name of the other host's interface.
bool is_usable(const sockaddr* socket) {
  if (socket == nullptr) return false;
  if (socket->sa_family != AF_INET6) return socket->sa_family == AF_INET;
  return !IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(socket)->sin6_addr);
}

/// The IPv6 addresses that cannot be used until no other host has turned out to have them.
std::vector<Address> tentative_addresses() {
  std::vector<Address> tentative;
  std::ifstream table("/proc/thread-self/net/if_inet6");
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    std::string digits;
    std::string ignored;
    unsigned flags = 0;
    fields >> digits >> ignored >> ignored >> ignored >> std::hex >> flags;
    if ((flags & (IFA_F_TENTATIVE | IFA_F_OPTIMISTIC)) != IFA_F_TENTATIVE) continue;
    Address& address = tentative.emplace_back();
    for (std::size_t index = 0; index < address.size(); ++index)
      address[index] = std::stoi(digits.substr(2 * index, 2), nullptr, 16);
  }
  return tentative;
}

}  // namespace

bool is_ipv4(const Address& address) {
  return std::equal(address.begin(), address.begin() + ipv4_at, loopback.begin());
}

bool is_loopback(const Address& address) {
  return is_ipv4(address) ? address[ipv4_at] == 127
                          : std::memcmp(address.data(), &in6addr_loopback, 16) == 0;
}

std::string format_address(const Address& address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  const bool old = is_ipv4(address);
  return inet_ntop(old ? AF_INET : AF_INET6, &address[old ? ipv4_at : 0], text.data(), text.size());
}

SocketAddress::SocketAddress(const Address& address, std::uint16_t port) {
  if (is_ipv4(address)) {
    sockaddr_in socket{AF_INET, htons(port), {}, {}};
    std::memcpy(&socket.sin_addr, &address[ipv4_at], 4);
    std::memcpy(&storage, &socket, size = sizeof socket);
  } else {
    sockaddr_in6 socket{AF_INET6, htons(port), 0, {}, 0};
    std::memcpy(&socket.sin6_addr, address.data(), 16);
    std::memcpy(&storage, &socket, size = sizeof socket);
  }
}

SocketAddress::SocketAddress(const std::string& name, bool own_user_only)
    : own_user_only(own_user_only) {
  sockaddr_un socket{AF_UNIX, {}};
  // An abstract name starts with a zero byte.
  const std::size_t length = name.copy(&socket.sun_path[1], sizeof socket.sun_path - 1);
  std::memcpy(&storage, &socket, size = offsetof(sockaddr_un, sun_path) + 1 + length);
}

Address SocketAddress::address() const {
  return address_of(reinterpret_cast<const sockaddr&>(storage));
}

std::uint16_t SocketAddress::port() const {
  // Both families keep it in the same place.
  return ntohs(reinterpret_cast<const sockaddr_in&>(storage).sin_port);
}

std::string format_address(const std::vector<Address>& addresses, const char* separator) {
  std::string text;
  for (const Address& address : addresses)
    text += concat(text.empty() ? "" : separator, format_address(address));
  return text;
}

std::vector<Interface> interfaces() {
  const StandardDescriptorGuard guard;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw_system_error("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  const std::vector<Address> tentative = tentative_addresses();
  std::vector<Interface> found;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (!is_usable(entry->ifa_addr) || (entry->ifa_flags & IFF_UP) == 0) continue;
    const Address address = address_of(*entry->ifa_addr);
    const bool has_carrier = (entry->ifa_flags & IFF_RUNNING) != 0;
    found.push_back(
        {entry->ifa_name, address, has_carrier && std::ranges::count(tentative, address) == 0});
  }
  std::ranges::stable_sort(found, {}, [](const Interface& interface) {
    const std::string& name = interface.name;
    const bool is_bridge =
        name.starts_with("docker") || name.starts_with("br-") || name.starts_with("virbr");
    return std::tuple{is_loopback(interface.address), !interface.is_running, is_bridge,
                      !is_infiniband(interface), !is_ipv4(interface.address)};
  });
  return found;
}

bool has_address(const std::vector<Interface>& interfaces, const Address& address) {
  return std::ranges::count(interfaces, address, &Interface::address) > 0;
}

bool includes_this_host(const std::vector<Address>& addresses) {
  return std::ranges::any_of(addresses, [own = interfaces()](const Address& address) {
    return is_loopback(address) || has_address(own, address);
  });
}

bool names_loopback(const std::string& name) {
  const std::vector<Address> addresses = resolve(name, true);
  return name == "localhost" || (addresses.size() == 1 && is_loopback(addresses.front()));
}

bool names_this_host(const std::string& names) {
  std::array<char, 256> own{};
  gethostname(own.data(), own.size() - 1);
  if (names_loopback(names) || names == normalised(own.data())) return true;
  const std::vector<Address> addresses = resolve(names, true);
  try {
    return !addresses.empty() && includes_this_host(addresses);
  } catch (const ResourceError&) {
    // A sandbox may hide the interfaces, and a job on one host needs none.
    return false;
  }
}

std::vector<Address> resolve(const std::string& names, bool numeric_only) {
  const StandardDescriptorGuard guard;
  std::vector<Address> found;
  std::istringstream stream(names);
  for (std::string name; std::getline(stream, name, ',');) {
    if (name.starts_with('[') && name.ends_with(']')) name = name.substr(1, name.size() - 2);
    addrinfo hints{};
    hints.ai_flags = numeric_only ? AI_NUMERICHOST : 0;
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* list = nullptr;
    if (getaddrinfo(name.c_str(), nullptr, &hints, &list) != 0) continue;
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(list, freeaddrinfo);
    for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
      if (!is_usable(entry->ai_addr)) continue;
      const Address address = address_of(*entry->ai_addr);
      // A connection to 0.0.0.0 or :: goes to this host.
      found.push_back(format_address(address) == "0.0.0.0" || address == Address{} ? loopback
                                                                                   : address);
    }
  }
  return found;
}

}  // namespace allfold::bootstrap

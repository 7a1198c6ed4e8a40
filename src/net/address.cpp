#include "net/address.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <memory>
#include <sstream>

#include "base/posix.hpp"
#include "base/standard_descriptors.hpp"
#include "base/text.hpp"

namespace allfold::net {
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

}  // namespace

bool is_ipv4(const Address& address) {
  return std::equal(address.begin(), address.begin() + ipv4_at, loopback.begin());
}

bool is_loopback(const Address& address) {
  return is_ipv4(address) ? address[ipv4_at] == 127
                          : std::memcmp(address.data(), &in6addr_loopback, 16) == 0;
}

std::string spell(const Address& address) {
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

Address SocketAddress::address() const {
  return address_of(reinterpret_cast<const sockaddr&>(storage));
}

std::uint16_t SocketAddress::port() const {
  // Both families keep it in the same place.
  return ntohs(reinterpret_cast<const sockaddr_in&>(storage).sin_port);
}

std::vector<Interface> interfaces(const std::string& wanted) {
  const StandardDescriptorGuard guard;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw_system_error("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  std::vector<Interface> found;
  std::string others;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (!is_usable(entry->ifa_addr) || (entry->ifa_flags & IFF_UP) == 0) continue;
    const Interface interface { entry->ifa_name, address_of(*entry->ifa_addr) };
    if (wanted.empty() || normalised(interface.name) == wanted) found.push_back(interface);
    others += concat(others.empty() ? "; there are " : ", ", interface.name, " (",
                     spell(interface.address), ")");
  }
  if (found.empty() && !wanted.empty()) {
    throw InvalidArgumentError(
        concat("ALLFOLD_INTERFACE=", wanted, " is no interface with an address", others));
  }
  std::ranges::stable_sort(found, {}, [](const Interface& interface) {
    const std::string& name = interface.name;
    const bool is_bridge =
        name.starts_with("docker") || name.starts_with("br-") || name.starts_with("virbr");
    return std::tuple{is_loopback(interface.address), is_bridge, !is_ipv4(interface.address)};
  });
  return found;
}

std::vector<Address> resolve(const std::string& names) {
  const StandardDescriptorGuard guard;
  std::vector<Address> found;
  std::istringstream stream(names);
  for (std::string name; std::getline(stream, name, ',');) {
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* list = nullptr;
    if (getaddrinfo(name.c_str(), nullptr, &hints, &list) != 0) continue;
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(list, freeaddrinfo);
    for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
      if (is_usable(entry->ai_addr)) found.push_back(address_of(*entry->ai_addr));
    }
  }
  return found;
}

std::uint64_t machine_key() {
  const StandardDescriptorGuard guard;
  std::string kernel;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> kernel;
  if (kernel.empty()) {
    std::array<char, 256> hostname{};
    gethostname(hostname.data(), hostname.size() - 1);
    kernel = hostname.data();
  }
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  return control::keyed_hash({}, concat(kernel, " ", network.st_ino)) | 1U;
}

}  // namespace allfold::net

#include <algorithm>
#include <array>
#include <filesystem>
#include <vector>

#include "bootstrap/address.hpp"
#include "transport/ucx_worker.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

struct TcpSocket {
  int fd;
  std::uint16_t port;
  bool listens;
};

std::optional<TcpSocket> tcp_socket(int fd) {
  const auto option = [&](int name) {
    int value = 0;
    socklen_t size = sizeof value;
    getsockopt(fd, SOL_SOCKET, name, &value, &size);
    return value;
  };
  bootstrap::SocketAddress own;
  if (option(SO_PROTOCOL) != IPPROTO_TCP || getsockname(fd, own.get(), &own.size) != 0)
    return std::nullopt;
  return TcpSocket{fd, own.port(), option(SO_ACCEPTCONN) != 0};
}

/// Empty if they cannot be listed.
std::vector<TcpSocket> tcp_sockets() {
  std::vector<TcpSocket> sockets;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    const auto socket =
        tcp_socket(parse_number<int>(entry->path().filename().string()).value_or(-1));
    if (socket) sockets.push_back(*socket);
  }
  return sockets;
}

}  // namespace

InboundSockets::InboundSockets(std::span<const std::byte> address) {
  std::vector<TcpSocket> found = tcp_sockets();
  std::erase_if(found, [&](const TcpSocket& socket) {
    const std::array port{static_cast<std::byte>(socket.port >> 8U),
                          static_cast<std::byte>(socket.port)};
    return !socket.listens || std::ranges::search(address, port).empty();
  });
  if (found.size() != 1) return;
  listener_ = found[0].fd;
  port_ = found[0].port;
}

std::optional<int> InboundSockets::connections() const {
  if (listener_ < 0) return std::nullopt;
  const auto sockets = static_cast<int>(std::ranges::count(tcp_sockets(), port_, &TcpSocket::port));
  return sockets == 0 ? std::nullopt : std::optional{sockets - 1};
}

bool InboundSockets::has_stopped_listening() const {
  if (listener_ < 0) return false;
  const std::optional<TcpSocket> socket = tcp_socket(listener_);
  return !socket || !socket->listens || socket->port != port_;
}

}  // namespace allfold::transport

#include "transport/ucx_sockets.hpp"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>

#include "bootstrap/address.hpp"
#include "util/posix.hpp"
#include "util/process.hpp"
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

std::uint16_t remote_port_of(const TcpSocket& socket) {
  bootstrap::SocketAddress remote;
  if (getpeername(socket.fd, remote.get(), &remote.size) == 0) return remote.port();
  // This answers before the connection is made and after it has broken, but only to so short a
  // size.
  remote.size = sizeof(sockaddr_in);
  return getsockopt(socket.fd, SOL_SOCKET, SO_PEERNAME, remote.get(), &remote.size) == 0
             ? remote.port()
             : 0;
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

/// 0 unless it is an open socket.
ino_t inode_of_socket(int fd) {
  struct stat facts {};
  return fstat(fd, &facts) == 0 && S_ISSOCK(facts.st_mode) ? facts.st_ino : 0;
}

/// Their inodes, by descriptor. UCX may have closed one since, and its number may have another use.
Guarded<std::map<int, ino_t>>& outbound_sockets() {
  static auto* all = new Guarded<std::map<int, ino_t>>;
  return *all;
}

void close_outbound_sockets_in_child() {
  for (const auto& [fd, inode] : outbound_sockets().value) {
    if (inode != 0 && inode_of_socket(fd) == inode) close(fd);
  }
  outbound_sockets().mutex.unlock();
}

[[maybe_unused]] const int outbound_fork_handler =
    pthread_atfork([] { outbound_sockets().mutex.lock(); },
                   [] { outbound_sockets().mutex.unlock(); }, close_outbound_sockets_in_child);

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

std::optional<std::vector<std::uint16_t>> InboundSockets::remote_ports() const {
  if (listener_ < 0) return std::nullopt;
  std::vector<std::uint16_t> ports;
  bool listens = false;
  for (const TcpSocket& socket : tcp_sockets()) {
    if (socket.port != port_) continue;
    listens |= socket.listens;
    if (!socket.listens) ports.push_back(remote_port_of(socket));
  }
  return listens ? std::optional{ports} : std::nullopt;
}

bool InboundSockets::has_stopped_listening() const {
  if (listener_ < 0) return false;
  const std::optional<TcpSocket> socket = tcp_socket(listener_);
  return !socket || !socket->listens || socket->port != port_;
}

// A new socket takes the lowest free descriptor, unless another thread opens or closes one.
OutboundSocket::OutboundSocket(std::uint16_t remote_port, const std::function<void()>& connect) {
  const int likeliest = Descriptor{open("/", O_PATH | O_CLOEXEC)}.get();
  connect();
  if (remote_port == 0) return;
  const auto leads_elsewhere = [&](const TcpSocket& each) {
    return remote_port_of(each) != remote_port;
  };
  std::optional<TcpSocket> socket = tcp_socket(likeliest);
  if (!socket || leads_elsewhere(*socket)) {
    std::vector<TcpSocket> found = tcp_sockets();
    std::erase_if(found, leads_elsewhere);
    if (found.size() != 1) return;
    socket = found[0];
  }
  fd_ = socket->fd;
  port_ = socket->port;
  const std::lock_guard lock(outbound_sockets().mutex);
  outbound_sockets().value[fd_] = inode_of_socket(fd_);
}

bool OutboundSocket::is_stalled() const {
  const std::optional<TcpSocket> socket = tcp_socket(fd_);
  tcp_info info{};
  socklen_t size = sizeof info;
  return socket && socket->port == port_ &&
         getsockopt(fd_, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
         (info.tcpi_retransmits > 0 || info.tcpi_probes > 0);
}

}  // namespace allfold::transport

// UCX does not tell a receiver that a TCP connection has ended, or that it has stopped listening,
// nor a sender which connection is its own. So this asks the kernel.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace allfold::transport {

/// The sockets on which a UCX worker receives.
class InboundSockets {
 public:
  /// Finds this process's listening socket whose port is in the worker's `address`.
  explicit InboundSockets(std::span<const std::byte> address);

  /// 0 if it was not found.
  [[nodiscard]] std::uint16_t port() const { return port_; }
  /// For each connection that it has accepted and not yet read to its end, the port at the other
  /// end. Nothing if that cannot be told.
  [[nodiscard]] std::optional<std::vector<std::uint16_t>> remote_ports() const;
  /// UCX closes the socket for good when it cannot accept a connection.
  [[nodiscard]] bool has_stopped_listening() const;

 private:
  int listener_ = -1;
  std::uint16_t port_ = 0;
};

/// The socket on which a UCX worker sends to another. No forked child keeps it, since the other end
/// waits for a dead rank's last data for as long as the connection is open.
class OutboundSocket {
 public:
  OutboundSocket() = default;
  /// Runs `connect`, which opens a connection to `remote_port`, and looks for its socket.
  OutboundSocket(std::uint16_t remote_port, const std::function<void()>& connect);

  /// That at this end, or 0 if it was not found.
  [[nodiscard]] std::uint16_t port() const { return port_; }
  /// Whether its latest packets have gone unanswered. TCP may then wait for up to two minutes
  /// before it tries again, and the other end may have given the connection up.
  [[nodiscard]] bool is_stalled() const;

 private:
  int fd_ = -1;
  std::uint16_t port_ = 0;
};

}  // namespace allfold::transport

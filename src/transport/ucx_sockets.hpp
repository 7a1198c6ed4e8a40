// The TCP sockets on which a UCX worker receives. UCX does not tell a receiver that a connection
// has ended, or that it has stopped listening, so this asks the kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace allfold::transport {

class InboundSockets {
 public:
  /// Finds this process's listening socket whose port is in the worker's `address`.
  explicit InboundSockets(std::span<const std::byte> address);

  /// How many connections it has accepted and not yet read to their end. Nothing if that cannot be
  /// told, as when data does not travel over TCP.
  [[nodiscard]] std::optional<int> connections() const;
  /// UCX closes the socket for good when it cannot accept a connection.
  [[nodiscard]] bool has_stopped_listening() const;

 private:
  int listener_ = -1;
  std::uint16_t port_ = 0;
};

}  // namespace allfold::transport

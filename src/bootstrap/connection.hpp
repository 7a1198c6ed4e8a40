// Connections that carry control messages, over a Unix socket or TCP. No call's data travels on
// them.
#pragma once

#include <poll.h>

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "bootstrap/address.hpp"
#include "bootstrap/descriptor_passing.hpp"
#include "bootstrap/messages.hpp"
#include "util/clock.hpp"
#include "util/posix.hpp"

namespace allfold::bootstrap {

/// No member waits.
class Connection {
 public:
  enum class Ending : std::uint8_t {
    /// The other process closed it, or sent a malformed message.
    closed,
    /// The other host knows nothing of it, or of the port.
    reset,
    /// The same, soon after packets went unanswered.
    reset_after_silence,
    /// The other host did not answer, or something on the way answered in its place.
    silence,
  };

  /// Messages can be sent at once. If it cannot be made, it ends.
  static Connection open(SocketAddress address);

  Connection() = default;
  Connection(Socket socket, bool is_local);

  /// False once `receive` has found its end.
  explicit operator bool() const { return static_cast<bool>(socket_); }
  [[nodiscard]] bool is_local() const { return is_local_; }
  /// After its end.
  [[nodiscard]] Ending ending() const;
  /// Over TCP, has the kernel probe the other host, which answers for a stopped process too.
  void end_after_silence(Seconds limit) const;

  /// Whether packets are going unanswered. To be called often, since `ending` relies on it.
  bool look_for_silence();

  /// What `poll` should wait for.
  [[nodiscard]] pollfd event() const;
  [[nodiscard]] bool flushed() const { return outgoing_.empty(); }
  [[nodiscard]] Address own_address() const;
  [[nodiscard]] Address peer_address() const;

  /// What finds no room is queued. A Unix socket can carry a `file` too, which cannot be queued,
  /// so the other end must have read what came before.
  void send(const Message& message, int file = -1) { send_frame(encode(message), file); }
  /// Also sends what is queued. A malformed message ends the connection. Over a Unix socket the
  /// caller needs a `StandardDescriptorGuard`.
  std::optional<Message> receive() { return receive_as<Message>(); }
  /// The file that was received last, or none. Throws if this process had no descriptor for it.
  Descriptor take_file() { return file_.take(); }

  /// The same for the messages of another protocol.
  void send_frame(std::span<const std::byte> frame, int file = -1);
  template <class Variant>
  std::optional<Variant> receive_as() {
    const auto frame = receive_frame();
    if (!frame) return std::nullopt;
    auto message = decode<Variant>(*frame);
    if (!message) close();
    return message;
  }

 private:
  std::optional<std::vector<std::byte>> receive_frame();
  /// Reads until `incoming_` has at most `size` bytes. Returns what `recv` does.
  ssize_t read_up_to(std::size_t size);
  void flush(int file = -1);
  void note_error();
  void close();

  Socket socket_;
  bool is_local_ = false;
  std::vector<std::byte> outgoing_;
  /// One message at most, after its length.
  std::vector<std::byte> incoming_;
  ReceivedFile file_;
  int error_ = 0;
  /// Until when a reset counts as one after silence.
  Clock::time_point in_doubt_until_{};
  bool was_in_doubt_ = false;
  /// From `open` until the first byte comes.
  bool is_opening_ = false;
};

class ListeningSocket {
 public:
  /// For TCP, on all interfaces or on loopback alone. Port 0 takes any that is free.
  ListeningSocket(std::uint16_t port, bool loopback_only);
  /// For a Unix socket. It is false if another socket has the name.
  explicit ListeningSocket(SocketAddress address);
  ListeningSocket(const ListeningSocket&) = delete;
  ListeningSocket& operator=(const ListeningSocket&) = delete;
  ~ListeningSocket();

  explicit operator bool() const { return static_cast<bool>(socket_); }
  [[nodiscard]] std::uint16_t port() const { return address_.port(); }
  [[nodiscard]] pollfd event() const { return {socket_.get(), POLLIN, 0}; }
  /// One that has ended, if nobody is waiting. Throws ResourceError.
  [[nodiscard]] Connection accept() const;

 private:
  SocketAddress address_;
  Socket socket_;
};

/// Ends another thread's `poll`.
class EventFd {
 public:
  EventFd();

  [[nodiscard]] pollfd event() const { return {counter_.get(), POLLIN, 0}; }
  void signal() const;
  void reset() const;

 private:
  Socket counter_;
};

/// Whether a rank of a release before protocol 5 listens at this Unix socket's name. Those use
/// SOCK_SEQPACKET, whose names are apart, so no handshake can show the difference.
bool has_earlier_release(SocketAddress address);

/// Whether this process can open `count` more. If not, `errno` says why.
bool has_descriptors(int count);
/// Throws ResourceError, "could not <action>: ...", unless it can.
void require_descriptors(int count, std::string_view action);

/// For a wait that takes a connection to end, which another thread would fail to accept unnoticed.
class ShortageWatch {
 public:
  /// Throws as `require_descriptors` does, once none has been free for some time.
  void check(std::string_view action);

 private:
  std::optional<Clock::time_point> since_;
};

/// False if the system refused, with the reason in `errno`.
bool wait_for_any(std::span<pollfd> events, std::chrono::milliseconds limit);

}  // namespace allfold::bootstrap

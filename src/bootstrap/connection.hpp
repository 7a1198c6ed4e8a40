// TCP connections that carry control messages. No call's data travels on them.
#pragma once

#include <poll.h>

#include <optional>
#include <string_view>
#include <vector>

#include "bootstrap/address.hpp"
#include "bootstrap/messages.hpp"
#include "util/clock.hpp"
#include "util/posix.hpp"

namespace allfold::bootstrap {

/// No member waits.
class Connection {
 public:
  enum class Ending : std::uint8_t {
    /// The other process closed it, or spoke nonsense.
    closed,
    /// The other host knows nothing of it, or of the port.
    reset,
    /// The same, soon after packets went unanswered.
    reset_after_silence,
    /// The other host did not answer, or something on the way answered in its place.
    silence,
  };

  /// Messages can be sent at once. If it cannot be made, it ends.
  static Connection open(const Address& address, std::uint16_t port);

  Connection() = default;
  explicit Connection(Socket socket);

  /// False once `receive` has found its end.
  explicit operator bool() const { return static_cast<bool>(socket_); }
  /// After its end.
  [[nodiscard]] Ending ending() const;
  /// Has the kernel probe the other host, which answers for a stopped process too.
  void end_after_silence(Seconds limit) const;

  /// Whether packets are going unanswered. To be called often, since `ending` relies on it.
  bool look_for_silence();

  /// What `poll` should wait for.
  [[nodiscard]] pollfd event() const;
  [[nodiscard]] bool flushed() const { return outgoing_.empty(); }
  [[nodiscard]] Address own_address() const;
  [[nodiscard]] Address peer_address() const;

  void send(const Message& message);
  /// Also sends what had found no room. Nonsense ends the connection.
  std::optional<Message> receive();

 private:
  void flush();
  void note_error();

  Socket socket_;
  std::vector<std::byte> outgoing_;
  /// One message at most, after its length.
  std::vector<std::byte> incoming_;
  int error_ = 0;
  /// Until when a reset counts as one after silence.
  Clock::time_point in_doubt_until_{};
  bool was_in_doubt_ = false;
  /// From `open` until the first byte comes.
  bool is_opening_ = false;
};

class Port {
 public:
  /// On all interfaces, or on loopback alone. Number 0 takes any that is free.
  Port(std::uint16_t number, bool loopback_only);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  /// Frees the number at once, even while another thread's `poll` holds the socket.
  ~Port() { shutdown(socket_.get(), SHUT_RDWR); }

  [[nodiscard]] std::uint16_t number() const { return number_; }
  [[nodiscard]] pollfd event() const { return {socket_.get(), POLLIN, 0}; }
  /// One that has ended, if nobody is waiting.
  [[nodiscard]] Connection accept() const;

 private:
  Socket socket_;
  std::uint16_t number_;
};

/// Ends another thread's `poll`.
class EventFd {
 public:
  EventFd();

  [[nodiscard]] pollfd event() const { return {counter_.get(), POLLIN, 0}; }
  void ring() const;
  void reset() const;

 private:
  Socket counter_;
};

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

void wait_for_any(std::vector<pollfd> events, std::chrono::milliseconds limit);

}  // namespace allfold::bootstrap

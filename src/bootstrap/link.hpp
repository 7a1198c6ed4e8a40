// Unix sockets that carry whole messages and descriptors. Their names are abstract: they belong
// to the network namespace, appear in no file system, and vanish with their owner.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "bootstrap/messages.hpp"
#include "util/posix.hpp"

namespace allfold::bootstrap {

/// What a link has for its reader.
struct Delivery {
  template <class Body>
  [[nodiscard]] const Body* as() const {
    return message ? std::get_if<Body>(&*message) : nullptr;
  }

  /// Nothing if the peer hung up or sent nonsense.
  std::optional<Message> message;
  Descriptor file;
};

/// No member waits.
class Link {
 public:
  /// An empty link if nobody listens there, or has room.
  static Link connect(const std::string& place);

  Link() = default;
  explicit Link(Socket socket) : socket_(std::move(socket)) {}

  explicit operator bool() const { return static_cast<bool>(socket_); }
  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] bool peer_is_own_user() const;

  /// False if there is no room yet. A peer that has gone shows at the next `receive`.
  bool send(const Message& message, int file = -1) const;
  /// Nothing if nothing has come yet.
  [[nodiscard]] std::optional<Delivery> receive() const;

 private:
  Socket socket_;
};

class Listener {
 public:
  /// Nothing if another holds the name.
  static std::optional<Listener> open(const std::string& place);

  [[nodiscard]] int fd() const { return socket_.get(); }
  /// An empty link if nobody is waiting.
  [[nodiscard]] Link accept() const;

 private:
  explicit Listener(Socket socket) : socket_(std::move(socket)) {}

  Socket socket_;
};

}  // namespace allfold::bootstrap

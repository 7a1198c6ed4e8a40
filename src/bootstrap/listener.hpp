// A process's TCP ports. One thread challenges whoever connects, and hands those who hold an id to
// that id's office. The thread and the ports last only while an office is open.
#pragma once

#include <memory>
#include <vector>

#include "bootstrap/connection.hpp"

namespace allfold::bootstrap {

/// The switchboard's thread calls it, and it must not wait.
class ConnectionHandler {
 public:
  ConnectionHandler() = default;
  ConnectionHandler(const ConnectionHandler&) = delete;
  ConnectionHandler& operator=(const ConnectionHandler&) = delete;
  virtual ~ConnectionHandler() = default;

  /// If not, callers are turned away, and may try again.
  [[nodiscard]] virtual bool is_open() const { return true; }
  virtual void admit(Connection connection, const Knock& knock) = 0;
  /// Does what it can, and adds what it then waits for.
  virtual void serve(std::vector<pollfd>& /*events*/) {}
};

/// Returns the port. If `port` is 0, that is one which the process's offices share.
std::uint16_t add_handler(const UniqueId& id, std::shared_ptr<ConnectionHandler> office,
                          std::uint16_t port, bool loopback_only);

/// Does nothing if this process has none for the id.
void remove_handler(const UniqueId& id);

}  // namespace allfold::bootstrap

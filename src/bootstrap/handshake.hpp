// The two ends of the handshake, in which each proves to the other that it holds a unique id:
// `Challenge`, `Hello`, `Admission`. It is the same over a Unix socket and over TCP. No member
// waits.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "bootstrap/connection.hpp"

namespace allfold::bootstrap {

/// A rank's `Hello`, but for the proof and the nonce.
Hello hello_of(const UniqueId& id, int size, int rank, std::uint64_t host = 0);

/// The error if a caller differs from the `first` in its release or its size, or another has its
/// rank.
std::optional<Error> find_conflict(const Hello& first, const Hello& hello, bool is_rank_taken);

/// The connecting end. It tries all addresses side by side, so a dead end delays nothing.
class Connector {
 public:
  /// For the id's Unix socket.
  Connector(const UniqueId& id, const Hello& hello);
  /// For TCP. A connection ends after `silence` without an answer from the other host.
  Connector(const UniqueId& id, const Hello& hello, const std::vector<Address>& addresses,
            std::uint16_t port, Seconds silence);

  /// The first connection that has been admitted. Until then, it connects again where it must.
  std::optional<Connection> advance();
  /// Whether a handshake is under way.
  [[nodiscard]] bool is_connecting() const;
  /// Whether every address has refused it, or stayed silent, at least once.
  [[nodiscard]] bool was_refused() const;
  /// Whether every address has no route, has refused it again and again, or has not answered
  /// within the limit of silence.
  [[nodiscard]] bool is_hopeless() const;
  /// Whether some host refused it the last time.
  [[nodiscard]] bool was_answered() const;
  /// Whether its host has said again and again that nobody is there. Only for a single address.
  [[nodiscard]] bool found_nobody() const;
  /// Whether its host has not answered within the limit of silence. Likewise.
  [[nodiscard]] bool found_silence() const;
  /// Whether its packets are going unanswered. Likewise.
  bool is_stalled() { return candidates_.front().connection.look_for_silence(); }
  /// For a listener that may have admitted it, though `advance` has yet to hear so.
  void send_after_hello(const Message& message);
  void add_events(std::vector<pollfd>& events) const;
  /// "10.0.0.1 and fd00::1, port 20001"
  [[nodiscard]] const std::string& destination() const { return destination_; }

 private:
  struct Candidate {
    SocketAddress address;
    Connection connection{};
    std::optional<std::uint64_t> challenge{};
    /// Not 0 once the hello has been sent.
    std::uint64_t nonce = 0;
    Clock::time_point next_try{};
    bool refused = false;
    /// How many times in a row the other host has refused it.
    int rejections = 0;
    /// False if the last try failed before a packet left this host.
    bool has_route = true;
  };

  /// Returns the connection once it has been admitted.
  std::optional<Connection> advance(Candidate& candidate) const;

  UniqueId id_;
  Hello hello_;
  Seconds silence_{};
  std::string destination_ = "a Unix socket";
  Clock::time_point first_try_ = Clock::now();
  /// Its first try, or the first since it was admitted.
  std::optional<Clock::time_point> trying_since_;
  std::vector<Candidate> candidates_;
};

/// Takes the connections that have proved one id. It must not wait.
class ConnectionHandler {
 public:
  ConnectionHandler() = default;
  ConnectionHandler(const ConnectionHandler&) = delete;
  ConnectionHandler& operator=(const ConnectionHandler&) = delete;
  virtual ~ConnectionHandler() = default;

  /// If not, connections are refused, and their connectors try again.
  [[nodiscard]] virtual bool is_open() const { return true; }
  virtual void admit(Connection connection, const Hello& hello) = 0;
  /// Reads and answers what has come.
  virtual void serve() {}
  virtual void add_events(std::vector<pollfd>& /*events*/) const {}
};

/// The listening end. It challenges whoever connects, and passes those who hold an id on to that
/// id's handler.
class Acceptor {
 public:
  /// It keeps at most `capacity` connections that have yet to prove themselves. The oldest gives
  /// way, so stray connections cannot keep a rank out; but only once it has had `patience`.
  explicit Acceptor(std::size_t capacity, Clock::duration patience = {})
      : capacity_(capacity), patience_(patience) {}

  /// Replaces any earlier handler of the id. Several ids may share a socket.
  void add(const UniqueId& id, std::shared_ptr<ConnectionHandler> handler,
           std::shared_ptr<ListeningSocket> socket);
  /// False if the id has no handler.
  bool remove(const UniqueId& id);
  [[nodiscard]] bool empty() const { return services_.empty(); }

  /// Challenges new connections. Throws ResourceError if it cannot take one.
  void accept();
  /// Admits those that have answered, and lets every handler serve.
  void serve();
  /// `accepts` says whether the caller will `accept`.
  void add_events(std::vector<pollfd>& events, bool accepts = true) const;

 private:
  struct Stranger {
    Connection connection;
    /// The nonce that it was sent, and when.
    std::uint64_t challenge;
    Clock::time_point since;
  };

  struct Service {
    UniqueId id;
    std::shared_ptr<ConnectionHandler> handler;
    std::shared_ptr<ListeningSocket> socket;
  };

  [[nodiscard]] bool has_room() const;
  [[nodiscard]] std::vector<const ListeningSocket*> sockets() const;
  void admit(Connection connection, std::uint64_t challenge, const Hello& hello);

  std::size_t capacity_;
  Clock::duration patience_;
  std::map<Digest, Service> services_;
  std::deque<Stranger> unauthenticated_;
};

// A process's TCP ports. One thread runs the handshake on them and serves their handlers. The
// thread and the ports last only while there is a handler.

/// Returns the port. If `port` is 0, that is one which the process's handlers share, and its
/// number selects the same one again.
std::uint16_t add_handler(const UniqueId& id, std::shared_ptr<ConnectionHandler> handler,
                          std::uint16_t port, bool loopback_only);

/// Does nothing if this process has none for the id.
void remove_handler(const UniqueId& id);

}  // namespace allfold::bootstrap

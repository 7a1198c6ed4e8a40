// The bootstrap server of a communicator that may span hosts. It works in rounds: once every client
// has sent a record, it sends all the records to each. It listens on TCP, and runs on the listener
// thread of the process that the unique id names.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "bootstrap/handshake.hpp"
#include "core/settings.hpp"

namespace allfold::bootstrap {

class Server final : public ConnectionHandler {
 public:
  /// A client is lost after `silence` without an answer from its host.
  explicit Server(Seconds silence) : silence_(silence) {}

  [[nodiscard]] bool is_open() const override { return !is_over_; }
  void admit(Connection connection, const Hello& hello) override;
  void serve() override;
  void add_events(std::vector<pollfd>& events) const override;

 private:
  struct AdmittedRank {
    Connection connection;
    Hello hello;
    /// Its part in the current round.
    std::optional<std::vector<std::byte>> record{};
  };

  [[nodiscard]] std::optional<Error> conflict_with(const Hello& hello) const;
  [[nodiscard]] std::vector<int> missing_ranks() const;
  void receive_from(AdmittedRank& client);
  void update_status(const ServerStatus& status);
  void send_addresses();
  void finish_round();
  /// Fails set-up on every client, unless it has failed already.
  void fail(const Error& error);
  /// A conflict is the better explanation of whatever goes wrong after it.
  void give_up(const Error& error) { fail(conflict_.value_or(error)); }

  Seconds silence_{};
  std::list<AdmittedRank> clients_;
  ServerStatus status_;
  /// Two clients disagree on the size or the version, or have the same rank.
  std::optional<Error> conflict_;
  std::optional<Error> failure_;
  /// The ranks that have disconnected and have not come back, in the order in which they left.
  std::vector<int> lost_;
  bool is_first_round_ = true;
  bool is_last_round_ = false;
  bool is_over_ = false;
};

/// Starts a server for TCP in this process, on `port` or with 0 on any, and returns the port.
std::uint16_t start_server(const UniqueId& id, std::uint16_t port, const Settings& settings);

}  // namespace allfold::bootstrap

// One rank's connection to the bootstrap server (server.hpp), over a Unix socket or TCP.
#pragma once

#include <functional>
#include <span>

#include "bootstrap/late_warning.hpp"
#include "bootstrap/rendezvous.hpp"
#include "bootstrap/server.hpp"

namespace allfold::bootstrap {

/// It connects during its first wait. Its timeout counts from its construction.
class Client {
 public:
  /// Over the id's Unix socket. If nobody listens there, this rank runs the server.
  Client(const UniqueId& id, int size, int rank, Seconds timeout, Watch watch,
         LateWarning& warning);
  /// Over TCP, to the server's address in the id. When the client is destroyed, this process stops
  /// serving the id.
  Client(const Rendezvous& rendezvous, const Settings& settings, Seconds timeout, Watch watch,
         LateWarning& warning);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  [[nodiscard]] bool is_local() const { return is_local_; }
  /// Equal for ranks that count as one host.
  [[nodiscard]] std::uint64_t host() const { return hello_.host; }
  /// After the first round over TCP: this rank's address, as the server sees it.
  [[nodiscard]] const Address& address() const { return address_; }

  /// One round. It returns every rank's record, which lasts until the next round. One rank may add
  /// a `file`. Throws if any rank fails, dies or is too late.
  std::vector<std::span<const std::byte>> exchange(std::span<const std::byte> mine, int file = -1);
  /// The file of the last round.
  Descriptor take_file() { return connection_->take_file(); }
  /// The last round, after which a rank's leaving is no loss.
  void finish();
  /// For other waits during set-up: throws as a round does, once this rank has to give up.
  void check();
  /// Tells the other ranks why this one gives up.
  void fail(const Error& error) noexcept;
  /// Runs steps of set-up. If they throw, it calls `fail` and throws too.
  void run(const std::function<void()>& steps);

  // The rest is for TCP, while the ranks may yet find each other on one host. None of it waits.

  /// Connects if need be. Returns the server's latest status, or nothing if there is no server.
  std::optional<ServerStatus> poll_status();
  /// Null once it has been admitted.
  [[nodiscard]] const Connector* connector() const { return connection_ ? nullptr : &connector_; }
  /// Without a timeout: throws if a rank has left the server and has not come back.
  void throw_if_rank_is_lost() const;
  /// Tells the server that the ranks do not need it.
  void withdraw();
  /// What to add to a timeout if the server was never reached, or else nothing.
  [[nodiscard]] std::string unreached() const;

 private:
  [[nodiscard]] int size() const { return hello_.size; }
  [[nodiscard]] int rank() const { return hello_.rank; }
  [[nodiscard]] bool is_overdue(Seconds grace = {}) const {
    return Clock::now() >= deadline_ + grace;
  }
  [[nodiscard]] int server_rank() const;

  void try_to_serve_on_host();
  void try_to_serve_over_tcp();
  void advance();
  void handle(const Message& message);
  void throw_if_failed() const;
  void warn_if_due();
  void check_time();
  [[noreturn]] void throw_timeout() const;
  void run_watch();
  void wait_until(const std::function<bool()>& done);

  UniqueId id_;
  bool is_local_;
  Hello hello_;
  Seconds timeout_;
  Clock::time_point deadline_ = deadline_after(timeout_);
  Watch watch_;
  Clock::time_point next_watch_ = Clock::now() + inspection_period;
  LateWarning& warning_;

  Connector connector_;
  std::optional<Connection> connection_;
  std::optional<ServerStatus> status_;
  /// When the status first named its lost rank.
  Clock::time_point lost_at_;
  Address address_{};
  std::optional<Error> failure_;
  bool has_withdrawn_ = false;
  ShortageWatch shortage_;

  // The current round.
  std::vector<std::byte> records_;
  bool has_all_records_ = false;
  bool said_overdue_ = false;
  /// When it asked which ranks its warning should name.
  std::optional<Clock::time_point> asked_at_;

  /// The server on this host, if this rank runs it, and its socket until all ranks have come.
  std::shared_ptr<Server> server_;
  std::optional<Acceptor> acceptor_;
  /// Set while this rank has yet to start the TCP server, and why it could not.
  const Settings* server_settings_ = nullptr;
  std::string server_problem_;
};

}  // namespace allfold::bootstrap

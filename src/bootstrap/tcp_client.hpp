// One rank's connection to the TCP server (server.hpp), at the address in the id.
#pragma once

#include "bootstrap/client.hpp"

namespace allfold::bootstrap {

class TcpClient final : public Client {
 public:
  TcpClient(const Rendezvous& rendezvous, const Settings& settings, Seconds timeout, Watch watch,
            LateWarning& warning);
  /// This process stops serving the id.
  ~TcpClient() override { remove_handler(id_); }

  /// After the first round: this rank's address, as the server sees it.
  [[nodiscard]] const Address& address() const { return address_; }

  std::vector<std::span<const std::byte>> exchange(std::span<const std::byte> mine) override;
  void finish() override;
  void fail(const Error& error) noexcept override;

  // The rest is for the time in which the ranks may yet meet on one host. None of it waits.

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
  void advance() override;
  void sleep() override;
  void throw_if_failed() override;
  void check_time() override;

  void try_to_serve();
  void handle(const Message& message);
  void warn_if_due();

  UniqueId id_;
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

  /// Set while this rank has yet to start the TCP server, and why it could not.
  const Settings* server_settings_ = nullptr;
  std::string server_problem_;
};

}  // namespace allfold::bootstrap

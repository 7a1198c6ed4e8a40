// A rank among those of one host. It connects to the id's Unix socket only to be admitted
// (host_server.hpp), and runs that server itself if nobody listens there.
#pragma once

#include "bootstrap/client.hpp"
#include "bootstrap/host_server.hpp"

namespace allfold::bootstrap {

class HostClient final : public Client {
 public:
  HostClient(const UniqueId& id, int size, int rank, Seconds timeout, Watch watch,
             LateWarning& warning);

  std::vector<std::span<const std::byte>> exchange(std::span<const std::byte> mine) override;
  /// A round in which rank `from` passes `file` to all others, and itself gets none.
  Descriptor pass_file(int from, int file);
  void fail(const Error& error) noexcept override;
  void run(const std::function<void()>& steps) override;

 private:
  struct Question {
    Clock::time_point time;
    std::uint64_t heartbeat;
  };

  void advance() override;
  void sleep() override;
  void throw_if_failed() override;
  void check_time() override;

  void join();
  void handle(const Message& message);
  void try_to_serve();
  void serve();
  void stop_serving();
  /// Empty while it is not yet clear whether the server is stopped, which takes `patience`.
  std::vector<int> late_ranks(Seconds patience);
  [[noreturn]] void throw_unanswered() const;

  UniqueId id_;
  Connector connector_;
  /// Until this rank has joined the rounds: what it has of the server, and from it.
  std::optional<Connection> connection_;
  Descriptor queue_back_;
  std::optional<Error> refusal_;
  int server_rank_ = -1;

  std::optional<SharedRounds> rounds_;
  /// It has posted a record and waits for the others', and it has yet to `arrive`.
  bool is_in_round_ = false;
  bool is_arriving_ = false;
  /// Since when `late_ranks` has waited for a sign of the server.
  std::optional<Question> question_;

  /// While this rank admits the others. The socket's name is free once all have come.
  std::shared_ptr<HostServer> server_;
  std::optional<Acceptor> acceptor_;
};

}  // namespace allfold::bootstrap

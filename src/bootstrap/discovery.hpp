// Brings a communicator's ranks to one bootstrap server, which means finding out whether they span
// hosts.
//
// Unless that is known, a rank tries the Unix socket on its own host and, in parallel, connects to
// the TCP server. If all ranks arrive at the Unix socket, they stay there, so one host needs no
// network. If the TCP server sees two hosts, all ranks switch to it.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "bootstrap/head_search.hpp"
#include "bootstrap/host_client.hpp"
#include "bootstrap/interface_wait.hpp"
#include "bootstrap/secret_check.hpp"
#include "bootstrap/tcp_client.hpp"
#include "util/back_off.hpp"

namespace allfold::bootstrap {

/// Until `done`, and no longer than `limit`.
template <class Done>
void poll_briefly(Seconds limit, const Done& done) {
  const Clock::time_point deadline = deadline_after(limit);
  poll_until(BackOff::every(std::chrono::milliseconds{1}),
             [&] { return done() || Clock::now() >= deadline; });
}

/// A rank's record in the first round.
struct Introduction {
  std::uint64_t process;
  std::uint64_t host;
  /// Random. Rank 0's names the communicator.
  std::uint64_t nonce;
  Digest secret;
  Digest scheduler_job;
};

/// It owns the clients, and so lasts as long as set-up.
class Discovery {
 public:
  /// Waits for all ranks.
  Discovery(Rendezvous rendezvous, Settings settings, Seconds timeout, Watch watch);
  Discovery(const Discovery&) = delete;
  Discovery& operator=(const Discovery&) = delete;
  ~Discovery() = default;

  [[nodiscard]] bool spans_hosts() const { return !local_; }
  [[nodiscard]] Client& client() { return local_ ? static_cast<Client&>(*local_) : *tcp_; }
  /// Unless the ranks span hosts.
  [[nodiscard]] HostClient& host_client() { return local_.value(); }
  /// If they do: this rank's address, as the server sees it.
  [[nodiscard]] const Address& address() const {
    static constexpr Address none{};
    return local_ ? none : tcp_->address();
  }
  [[nodiscard]] const std::vector<Introduction>& ranks() const { return ranks_; }
  /// The same on all ranks. Unlike the caller's id, it is never used for a second communicator.
  [[nodiscard]] const UniqueId& id() const { return id_; }

 private:
  void find_on_host();
  void find_over_tcp();
  void introduce(Client& client, const Rendezvous& rendezvous);
  void watch();
  void watch_other_hosts();
  void throw_if_creator_is_out_of_reach();
  [[nodiscard]] bool expects_other_hosts() const;
  void throw_unless_ranks_span_hosts(const Error& error);
  void open_tcp_client(const Rendezvous& rendezvous);
  void search_for_head(bool waits);
  bool ask_for_other_hosts();

  const Rendezvous rendezvous_;
  const Settings settings_;
  const Seconds timeout_;
  const Watch callers_watch_;
  const Clock::time_point start_ = Clock::now();
  LateWarning warning_;
  InterfaceWait interface_wait_{settings_};

  // For a launcher's job, until all ranks have arrived.
  std::list<SecretCheck> secret_checks_;
  std::optional<HeadSearch> head_search_;

  /// Both are set once the way to the TCP server is known.
  std::optional<Rendezvous> tcp_rendezvous_;
  std::optional<TcpClient> tcp_;
  Clock::time_point first_tcp_try_;
  bool has_seen_other_hosts_ = false;
  std::optional<HostClient> local_;

  /// Empty until all ranks have arrived.
  std::vector<Introduction> ranks_;
  UniqueId id_;
};

}  // namespace allfold::bootstrap

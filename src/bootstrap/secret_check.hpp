// Ranks whose secrets differ look for each other at different addresses, so set-up alone would
// leave them waiting until the timeout. This check runs beside a set-up that is kept waiting, at an
// address that follows from the job's name alone. It can fail a set-up, but admits nobody to one.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/connection.hpp"
#include "bootstrap/rendezvous.hpp"

namespace allfold::bootstrap {

/// A rank, and where it got its secret.
struct SecretHolder {
  int rank;
  SecretSource source;
};

class SecretCheck {
 public:
  /// `rendezvous` has a `public_id`. The check uses TCP if it spans hosts, and otherwise a Unix
  /// socket that admits this user only.
  SecretCheck(const Rendezvous& rendezvous, const Settings& settings);

  /// For the start of set-up, and each `inspection_period` until all ranks have arrived. It does
  /// not wait. Throws MismatchError.
  void advance();
  /// What to add to a timeout if a rank with another secret was seen, or else nothing.
  [[nodiscard]] std::string suspicion() const;

 private:
  /// What the listening rank knows of those who have called themselves one rank.
  struct ProofsOfRank {
    bool had_same_secret = false;
    // The rest is about those with another secret.
    bool was_own_user = false;
    Clock::time_point first_heard{};
    std::optional<Clock::time_point> last_heard{};
  };

  void send_proof();
  void read_answer(Connection& connection);
  void listen();
  void answer(Connection& connection);
  void note_other_secret(const SecretProof& proof);
  [[nodiscard]] bool is_hopeless() const;

  UniqueId id_;
  /// Jobs of different sizes are different jobs.
  Digest job_;
  int size_;
  SecretHolder self_;
  /// The last rank that was seen with another secret.
  std::optional<SecretHolder> other_;

  std::vector<SocketAddress> addresses_;
  std::vector<Connection> asking_;
  Clock::time_point last_proof_{};
  bool is_accepted_ = false;

  // The rest is the listening rank's.
  std::function<std::unique_ptr<ListeningSocket>()> open_socket_;
  Clock::time_point listens_from_;
  std::unique_ptr<ListeningSocket> socket_;
  /// Connections whose proof has yet to come, each with the time at which it was accepted.
  std::deque<std::pair<Connection, Clock::time_point>> unanswered_;
  std::vector<ProofsOfRank> ranks_;
  bool has_refused_own_user_ = false;
  Clock::time_point last_new_rank_{};
  std::optional<Clock::time_point> two_jobs_seen_;
};

}  // namespace allfold::bootstrap

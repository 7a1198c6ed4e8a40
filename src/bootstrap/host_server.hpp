// The bootstrap server of a communicator on one host. It only admits the ranks: it compares what
// they passed, and hands each the files of shared_rounds.hpp, after which the rank hangs up. So it
// holds few connections at a time, however many ranks there are.
//
// The first rank to arrive runs it inside its own waits. So no rank has to come before another, and
// no thread is needed.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "bootstrap/handshake.hpp"
#include "bootstrap/shared_rounds.hpp"

namespace allfold::bootstrap {

class HostServer final : public ConnectionHandler {
 public:
  /// Both are those of the rank that runs it. `rounds` must outlive it.
  HostServer(const Hello& own, SharedRounds& rounds);

  [[nodiscard]] bool is_open() const override;
  void admit(Connection connection, const Hello& hello) override;
  void serve() override;
  void add_events(std::vector<pollfd>& events) const override;

  /// Whether so many ranks have yet to hang up that it should accept no more for now.
  [[nodiscard]] bool is_busy() const;
  /// Whether all ranks have joined the rounds.
  [[nodiscard]] bool is_finished() const { return !is_open() && !conflict_ && clients_.empty(); }
  /// Two callers disagree on the size or the version, or have the same rank, and it has waited long
  /// enough for others whom it could tell.
  [[nodiscard]] std::optional<Error> conflict_to_report() const;
  /// Tells the callers that are still connected why set-up has failed.
  void pass_on(const Error& failure);

 private:
  struct Caller {
    Connection connection;
    int rank;
    bool was_given_files;
  };

  const Hello own_;
  SharedRounds& rounds_;
  std::list<Caller> clients_;
  std::vector<bool> is_taken_;
  int arrivals_ = 1;
  /// The largest size that a caller has passed.
  int expected_arrivals_;
  std::optional<Error> conflict_;
  Clock::time_point conflict_found_;
};

}  // namespace allfold::bootstrap

// Some or all of a communicator's ranks, on one host, numbered from 0. A back end for one host
// works on a team, so it can also serve one host's part of a larger communicator.
#pragma once

#include <vector>

#include "health/monitor.hpp"

namespace allfold::health {

/// It takes and returns the team's numbers, and tells the monitor the communicator's. An error that
/// a back end words by itself must name ranks through `in_communicator`. Any thread may call it.
class Team {
 public:
  /// `members` are ranks of the communicator, with this one among them. `processes` has the
  /// `process_token()` of each. A bootstrap on one host has both (`Bootstrap::on_this_host`).
  Team(Monitor& monitor, std::vector<int> members, std::vector<std::uint64_t> processes);

  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int in_communicator(int rank) const { return members_[rank]; }
  /// The result asks `wait`, which must outlive it.
  [[nodiscard]] Wait in_communicator(const Wait& wait) const;
  /// The same on all members, and different for every team.
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] std::uint64_t process(int rank) const { return processes_[rank]; }
  [[nodiscard]] bool same_process(int rank) const { return process(rank) == process(rank_); }
  [[nodiscard]] Monitor& monitor() const { return monitor_; }

  // These are as the monitor's.
  [[nodiscard]] bool failed() const { return monitor_.failed(); }
  void throw_if_failed() const { monitor_.throw_if_failed(); }
  [[nodiscard]] bool is_lost(int rank) const { return monitor_.is_lost(members_[rank]); }
  [[nodiscard]] bool has_failed(int rank) const {
    return monitor_.board().has_failed(members_[rank]);
  }
  [[nodiscard]] std::vector<int> lost_ranks() const;
  void check_receiver(const Call& send) const {
    monitor_.check_receiver(members_[send.peer], send);
  }
  void inspect(const Wait& wait) const { monitor_.inspect(in_communicator(wait)); }
  [[noreturn]] void fail_for(std::vector<int> ranks, const Call& call) const;
  void fail_mismatch(std::uint64_t call, int rank_a, const Signature& a, int rank_b,
                     const Signature& b) const;

 private:
  Monitor& monitor_;
  std::vector<int> members_;
  std::vector<std::uint64_t> processes_;
  /// By rank of the communicator: its number here, or -1.
  std::vector<int> numbers_;
  int rank_;
  std::uint64_t id_;
};

}  // namespace allfold::health

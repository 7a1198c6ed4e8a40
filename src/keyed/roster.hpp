// The teams for collectives that have all their ranks on this node, in the same seats.
#pragma once

#include <memory>
#include <vector>

#include "keyed/team.hpp"

namespace allfold::keyed {

/// Such collectives need no common order. So when they come faster than one thread can run them,
/// and there are cores to spare, more teams share them out.
class Roster {
 public:
  Roster(Office& office, Seats seats);

  [[nodiscard]] const Seats& seats() const { return teams_.front()->seats(); }

  void add(UsePtr use);
  /// Passes on what has been added.
  void flush();
  void abort(const Fault& fault) noexcept;

  [[nodiscard]] bool idle() const;
  /// Has its teams free their communicators. It takes no more collectives.
  void retire();
  /// Whether they have, so that destroying it does not wait.
  [[nodiscard]] bool has_ended() const;

 private:
  Office* office_;
  std::size_t most_teams_;
  std::vector<std::unique_ptr<Team>> teams_;
  Batch ready_;
};

}  // namespace allfold::keyed

// Which hosts have lost each other. A cut has no direction, and is never taken back.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "allfold/error.hpp"
#include "health/board.hpp"

namespace allfold::health {

/// Any thread may call it, after `set_hosts`. On one host there is never a cut.
class Cuts {
 public:
  /// `host_of` numbers each rank's host from 0; `addresses` has one for each host.
  void set_hosts(std::vector<int> host_of, std::vector<std::string> addresses);
  [[nodiscard]] int hosts() const { return static_cast<int>(addresses_.size()); }
  [[nodiscard]] int host_of(int rank) const { return host_of_.empty() ? 0 : host_of_[rank]; }

  /// Host `finder` has found that host `silent` does not answer. False if that is known.
  bool add(int finder, int silent);
  [[nodiscard]] std::size_t count() const { return count_.load(); }
  [[nodiscard]] bool separate(int rank_a, int rank_b) const;

  /// Names the hosts that `rank` has lost, or else those that others have. There is a cut.
  [[nodiscard]] Error error(int rank, const PostedCall& call) const;

  /// As many of `ranks` as can all reach each other, in whole hosts; of equally many, those with
  /// the lowest rank. Both lists are ascending.
  [[nodiscard]] std::vector<int> largest_connected(const std::vector<int>& ranks) const;

 private:
  [[nodiscard]] bool is_cut(int host_a, int host_b) const {
    return cuts_.contains({host_a, host_b}) || cuts_.contains({host_b, host_a});
  }

  std::vector<int> host_of_;
  std::vector<std::string> addresses_;
  std::atomic<std::size_t> count_{0};
  mutable std::mutex mutex_;
  std::set<std::pair<int, int>> cuts_;
};

}  // namespace allfold::health

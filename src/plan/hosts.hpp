// Which ranks of a communicator share a host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace allfold::plan {

/// Hosts are numbered in the order of their first ranks.
class Hosts {
 public:
  /// Ranks with equal keys share a host.
  explicit Hosts(std::span<const std::uint64_t> keys);

  [[nodiscard]] int ranks() const { return static_cast<int>(host_of_.size()); }
  [[nodiscard]] int count() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] int of(int rank) const { return host_of_[rank]; }
  /// Ascending.
  [[nodiscard]] const std::vector<int>& members(int host) const { return members_[host]; }
  /// The rank's place among the members of its host.
  [[nodiscard]] int index_of(int rank) const { return indices_[rank]; }
  /// The ranks of the smallest host, and of the largest.
  [[nodiscard]] int fewest_members() const { return fewest_members_; }
  [[nodiscard]] int most_members() const { return most_members_; }

 private:
  std::vector<int> host_of_;
  std::vector<int> indices_;
  std::vector<std::vector<int>> members_;
  int fewest_members_;
  int most_members_ = 0;
};

}  // namespace allfold::plan

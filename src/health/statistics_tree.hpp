// Statistics across hosts travel on a binomial tree of gossip's links. The ranks' arrivals at each
// collective are merged on the way up to rank 0, which finds who was late and sends that down. The
// ranks' own counts spread both ways. What a link carries in a second does not grow with the ranks.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "health/gossip_messages.hpp"
#include "health/monitor.hpp"

namespace allfold::health {

/// One thread at a time may call it.
class StatisticsTree {
 public:
  explicit StatisticsTree(Monitor& monitor);

  /// Takes what this rank has counted since.
  void collect();
  /// What `rank` has yet to be told, if it is a neighbour in the tree. It then counts as told.
  std::optional<StatisticsUpdate> update_for(int rank);
  void enter(const StatisticsUpdate& update);

 private:
  struct TreeNeighbour {
    /// By rank, a checksum of its counts, and one of what shows it to be slow, as last sent.
    std::vector<std::uint64_t> counts, verdicts;
    int next_rank = 0;
    /// The `changes_` that it has heard all of.
    std::uint64_t changes = 0;
    std::int64_t next_time = 0;
  };

  void add(const ArrivalReport& report);
  [[nodiscard]] StatisticsUpdate::RankUpdate read(int rank) const;
  void list_changes(TreeNeighbour& neighbour, bool is_child, StatisticsUpdate& update) const;

  Monitor& monitor_;
  /// -1 for rank 0.
  int parent_;
  /// How many ranks its subtree has, itself included.
  int subtree_;
  std::map<int, TreeNeighbour> neighbours_;
  /// By collective, those that some ranks of the subtree have yet to report.
  std::map<std::uint64_t, Arrivals> incomplete_;
  ArrivalReport complete_;
  /// Grows whenever a slot changes.
  std::uint64_t changes_ = 0;
  std::uint64_t own_counts_;
};

}  // namespace allfold::health

// Matches the nodes' uses of each key, and so decides the one order in which all nodes run them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "keyed/budget.hpp"
#include "keyed/wire.hpp"

namespace allfold::keyed {

/// The node of rank 0 has one for each communicator key. It has no clock and does no talking of
/// its own. A node's k-th use of a key meets the k-th of every other.
class Arbiter {
 public:
  using Tell = std::function<void(int node, const Verdict&)>;

  /// `ranks` lists those of each node.
  Arbiter(std::vector<std::vector<int>> ranks, Budget& failures, Tell tell);

  void hear(int node, const Report& report);
  /// Ends the batch, if any collective has been told to run since the last.
  void launch();
  /// Drops the failed matches of retired keys.
  void forget_retired();

 private:
  struct Stand {
    std::optional<std::uint64_t> ticket;
    bool ready = false;
    std::vector<int> present;
  };

  struct Match {
    /// By node.
    std::vector<Stand> stands;
    int heard = 0;
    int ready = 0;
    /// Of the nodes that are ready.
    Claim agreed{};
    /// It is kept for the nodes that have yet to come.
    std::optional<Fault> fault{};
    Budget::Charge charge{};
  };

  [[nodiscard]] int nodes() const { return static_cast<int>(ranks_.size()); }
  std::optional<Fault> weigh(Match& match, int node, const Report& report) const;
  void keep_for_late_nodes(Match& match, const std::string& key) const;
  [[nodiscard]] Fault who_is_late(const Match& match, double seconds) const;

  std::vector<std::vector<int>> ranks_;
  Budget& failures_;
  Tell tell_;
  std::unordered_map<std::string, std::vector<Match>> matches_;
  bool batch_is_open_ = false;
};

}  // namespace allfold::keyed

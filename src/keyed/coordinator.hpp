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

/// The node of rank 0 has one for each communicator key. It reads no clock and sends nothing
/// itself. A node's k-th use of a key is matched with the k-th of every other node.
class Coordinator {
 public:
  using Respond = std::function<void(int node, const Response&)>;

  /// `ranks` lists those of each node.
  Coordinator(std::vector<std::vector<int>> ranks, Budget& failures, Respond respond)
      : ranks_(std::move(ranks)), failures_(failures), respond_(std::move(respond)) {}

  void on_report(int node, const NodeReport& report);
  /// Ends the batch, if any collective has been told to run since the last.
  void launch();
  /// Drops the failed matches of retired keys.
  void forget_retired();

 private:
  struct NodeProgress {
    std::optional<std::uint64_t> ticket;
    bool ready = false;
    std::vector<int> present;
  };

  struct KeyMatch {
    /// By node.
    std::vector<NodeProgress> progress;
    int reporters = 0;
    int ready = 0;
    /// Of the nodes that are ready.
    CollectiveRequest agreed{};
    /// It is kept for the nodes that have yet to come.
    std::optional<Fault> fault{};
    Budget::Charge charge{};
  };

  [[nodiscard]] int nodes() const { return static_cast<int>(ranks_.size()); }
  std::optional<Fault> merge_report(KeyMatch& match, int node, const NodeReport& report) const;
  [[nodiscard]] Fault who_is_late(const KeyMatch& match, double seconds) const;

  std::vector<std::vector<int>> ranks_;
  Budget& failures_;
  Respond respond_;
  std::unordered_map<std::string, std::vector<KeyMatch>> matches_;
  bool batch_is_open_ = false;
};

}  // namespace allfold::keyed

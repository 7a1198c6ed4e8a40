// This node's side of the collectives of one communicator key.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "keyed/batch_worker.hpp"
#include "keyed/coordinator.hpp"
#include "keyed/key_table.hpp"
#include "keyed/link.hpp"

namespace allfold::keyed {

/// It connects to the other nodes, reports each use to the coordinator, and acts on the responses.
/// A use that has been reported ready cannot fail locally, because the other nodes may already be
/// running it.
class NodeAgent {
 public:
  NodeAgent(ManagerContext& context, KeyTable& table, const UniqueId& communicator_key);

  [[nodiscard]] const UniqueId& communicator_key() const { return communicator_key_; }

  /// A use that is ready, or that has failed here.
  void submit(UsePtr use);
  /// Reports an open use, if there is a link.
  void report_progress(KeyUse& use);
  /// Looks for the other nodes with this layout, unless a worker exists or a use can start one.
  void offer(NodeLayout layout);

  /// Does all that can be done without waiting.
  void advance(Clock::time_point now);
  void sweep(Clock::time_point now);
  /// The manager is ending.
  void abort(const Fault& fault, Clock::time_point now) noexcept;
  /// Drops the failed uses of retired keys.
  void forget_retired();

  /// Whether it holds nothing that a new agent would lack, so that it can be destroyed.
  [[nodiscard]] bool is_disposable() const;

  /// Whether nothing here has a deadline.
  [[nodiscard]] bool idle() const {
    return (backlog_.empty() || !worker_) && awaiting_.empty() && next_batch_.empty() && !closing();
  }
  /// Whether it is waiting for the other nodes' last messages.
  [[nodiscard]] bool closing() const { return link_ && ended_; }

 private:
  [[nodiscard]] std::string_view budget_key() const;
  void bootstrap(Clock::time_point now);
  void keep_until_connected(KeyUse& use);
  /// Frees all that an ended one no longer needs.
  void release();
  void fail_bootstrap(const Fault& fault, Clock::time_point now);
  void fail(KeyUse& use, Fault fault);
  std::optional<Fault> validate(const KeyUse& use);
  [[nodiscard]] Fault layout_mismatch(const KeyUse& use) const;
  NodeReport make_report(KeyUse& use, NodeReport::Readiness state) const;
  void send(const NodeReport& report);
  void exchange_messages(Clock::time_point now);
  void apply(const Response& response);
  /// Fails all that has no response, now and from now on.
  void end(const Fault& own, const Fault& for_others, Clock::time_point now);
  [[nodiscard]] Fault in_ranks(const Fault& of_nodes) const;

  ManagerContext& context_;
  KeyTable& table_;
  const UniqueId communicator_key_;

  std::optional<NodeLayout> offered_;
  /// The use whose layout the worker bootstraps with; 0 for an offer.
  std::uint64_t initiator_ = 0;
  std::unique_ptr<BatchWorker> worker_;
  /// By node.
  std::vector<std::vector<int>> ranks_;
  std::optional<CoordinatorLink> link_;
  std::optional<Coordinator> coordinator_;
  std::vector<std::shared_ptr<Communicator>> checkers_;

  /// Not yet reported, in the order in which they closed.
  UseBatch backlog_;
  /// Reported ready, by ticket.
  std::unordered_map<std::uint64_t, UsePtr> awaiting_;
  /// For uses that are filling or overdue. They go after the backlog, which has earlier uses.
  std::vector<NodeReport> progress_reports_;
  UseBatch next_batch_;
  /// Other nodes must not take a batch that is held back for a silent coordinator.
  bool launch_is_due_ = false;
  std::optional<Fault> ended_;
  Clock::time_point closing_deadline_;
  /// Held once it has ended, when its only job is to repeat the reason.
  Budget::Charge charge_{};
};

}  // namespace allfold::keyed

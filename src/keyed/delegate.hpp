// This node's side of the collectives of one communicator key.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "keyed/arbiter.hpp"
#include "keyed/link.hpp"
#include "keyed/table.hpp"
#include "keyed/team.hpp"

namespace allfold::keyed {

/// It finds the other nodes, reports each use to the arbiter, and acts on the verdicts. A use that
/// has been reported ready cannot fail on its own any more: the others may already be running it.
class Delegate {
 public:
  Delegate(Office& office, Table& table, const UniqueId& communicator_key);

  [[nodiscard]] const UniqueId& communicator_key() const { return communicator_key_; }

  /// A use that is ready, or that has failed here.
  void propose(UsePtr use);
  /// Reports an open use, if there is a link.
  void report_progress(Use& use);
  /// Looks for the other nodes with these seats, unless it has some or has a better offer.
  void offer(Seats seats);

  /// Does all that can be done without waiting.
  void advance(Clock::time_point now);
  void sweep(Clock::time_point now);
  /// The manager is ending.
  void abort(const Fault& fault, Clock::time_point now) noexcept;
  /// Drops the failed uses of retired keys.
  void forget_retired();

  /// Whether a new one would do as well as this.
  [[nodiscard]] bool is_spent() const;

  /// Whether nothing here has a deadline.
  [[nodiscard]] bool idle() const {
    return (backlog_.empty() || !team_) && awaiting_.empty() && next_batch_.empty() && !parting();
  }
  /// Whether it is waiting for the other nodes' farewells.
  [[nodiscard]] bool parting() const { return link_ && ended_; }

 private:
  [[nodiscard]] std::string_view budget_key() const;
  void assemble(Clock::time_point now);
  void keep_until_nodes_meet(Use& use);
  /// Frees all that an ended one no longer needs.
  void release();
  void fail_assembly(const Fault& fault, Clock::time_point now);
  void fail(Use& use, Fault fault);
  std::optional<Fault> vet(const Use& use);
  [[nodiscard]] Fault misplacement(const Use& use) const;
  Report make_report(Use& use, Report::State state) const;
  void send(const Report& report);
  void confer(Clock::time_point now);
  void obey(const Verdict& verdict);
  /// Fails all that has no verdict, now and from now on.
  void end(const Fault& own, const Fault& for_others, Clock::time_point now);
  [[nodiscard]] Fault in_ranks(const Fault& of_nodes) const;

  Office& office_;
  Table& table_;
  const UniqueId communicator_key_;

  std::optional<Seats> offered_;
  /// The use whose seats the team is assembling with; 0 for an offer.
  std::uint64_t founder_ = 0;
  std::unique_ptr<Team> team_;
  /// By node.
  std::vector<std::vector<int>> ranks_;
  std::optional<Link> link_;
  std::optional<Arbiter> arbiter_;
  std::vector<std::shared_ptr<Communicator>> checkers_;

  /// Not yet reported, in the order in which they closed.
  Batch backlog_;
  /// Reported ready, by ticket.
  std::unordered_map<std::uint64_t, UsePtr> awaiting_;
  /// News of uses that are filling or overdue. It follows the backlog, with its earlier uses.
  std::vector<Report> reminders_;
  Batch next_batch_;
  /// Other nodes must not take a batch that is held back for a silent arbiter.
  bool launch_is_due_ = false;
  std::optional<Fault> ended_;
  Clock::time_point parting_deadline_;
  /// Once it has ended, and only repeats why.
  Budget::Charge charge_{};
};

}  // namespace allfold::keyed

// Matches this node's participants by key.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "keyed/context.hpp"
#include "keyed/submission.hpp"

namespace allfold::keyed {

/// A key has one open use at a time. A use that fails before it fills stays behind until the
/// participants that it lacks have come for its error: else they would join the key's next use,
/// and mix one step's data with another's. Its key is retired if it is forgotten before that.
class KeyTable {
 public:
  class KeyTableListener {
   public:
    virtual void on_ready(UsePtr use) = 0;
    /// `culprit` is the participant that did not fit in, or null.
    virtual void on_failed(const KeyUse& use, const KeyedSubmission* culprit) = 0;
    /// A failed use that spans nodes has all its participants, and they agree on their layout.
    virtual void on_layout_known(const UniqueId& communicator_key, NodeLayout layout) = 0;
    /// An open use that spans nodes has changed, or is overdue.
    virtual void on_stalled(KeyUse& use) = 0;

   protected:
    ~KeyTableListener() = default;
  };

  KeyTable(ManagerContext& context, KeyTableListener& listener)
      : context_(context), listener_(listener) {}

  void add(SubmissionPtr submission, Clock::time_point now);
  /// Reports the uses that are slow to fill, and times them out.
  void sweep(Clock::time_point now);

  /// Fails that use for the coordinator, if it is still open.
  void fail(const std::string& key, std::uint64_t ticket, const Fault& fault);
  /// Fails the open uses of one communicator key, or of any if it is null, and tells nobody else.
  void fail_all(const UniqueId* communicator_key, const Fault& fault);

  /// Drops the failed uses of retired keys.
  void forget_retired();

  [[nodiscard]] bool idle() const { return open_.empty(); }

 private:
  using OpenUses = std::unordered_map<std::string_view, UsePtr>;

  /// What is kept of a failed use. It holds nothing from a slab, where one small record would keep
  /// all of it.
  struct FailedUse {
    [[nodiscard]] bool has_rank(int rank) const;
    [[nodiscard]] bool lacks(const KeyedSubmission& submission) const;
    /// Whether nothing more is to come, if it has that many participants.
    [[nodiscard]] bool is_cleared(std::size_t count) const;
    void make_final();
    void add(const KeyedSubmission& submission);

    CollectiveRequest request;
    LocalConfig local;
    Fault fault;
    /// Those that have come.
    NodeLayout participants;
    bool awaits_signal;
    /// The lowest and the highest local count that its participants gave.
    std::size_t fewest, most;
    /// Whether all participants so far have a rank of their own, and agree on the counts.
    bool orderly = true;
    /// Once a rank has come twice, its coming again does not show that a new use has begun.
    bool has_duplicate = false;
    /// Without distinct ranks, a participant that is late looks like one that tries again. So all
    /// that come get the error.
    bool is_final = false;
    Budget::Charge charge{};
  };

  /// Ready signals that came before their use.
  struct EarlySignals {
    std::uint64_t count = 0;
    Budget::Charge charge{};
  };

  /// Gives the participant the error of a failed use that lacks it. False if there is none.
  bool add_to_failed_use(SubmissionPtr& submission);
  void add_to(FailedUse& failed, KeyedSubmission* submission);
  void charge(FailedUse& failed, const std::string& key);
  [[nodiscard]] std::optional<Fault> check_limits(const KeyedSubmission& submission,
                                                  bool opens) const;
  void signal(const std::string& key);
  OpenUses::iterator open(const KeyedSubmission& first, Clock::time_point now);
  void close_if_ready(OpenUses::iterator entry);
  void fail_open(OpenUses::iterator entry, Fault fault, SubmissionPtr culprit, bool notify);
  [[nodiscard]] Fault time_out(const KeyUse& use) const;

  ManagerContext& context_;
  KeyTableListener& listener_;
  OpenUses open_;
  std::unordered_map<std::string, std::vector<FailedUse>> failed_uses_;
  Budget signal_budget_{16 << 20};
  std::unordered_map<std::string, EarlySignals> signals_;
  std::uint64_t tickets_ = 0;
};

}  // namespace allfold::keyed

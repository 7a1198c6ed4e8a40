// Tells whether a call can still finish once ranks are lost. Gossip about a rank's end travels
// apart from its data, and may come first.
#pragma once

#include <map>

#include "core/backend.hpp"
#include "health/gossip_messages.hpp"
#include "multihost/scheduled_call.hpp"

namespace allfold::multihost {

/// One thread at a time calls it.
class LossTracker {
 public:
  explicit LossTracker(const MultihostContext& context) : context_(context) {}

  void count_finished(const Call& call) { done_.count(call.kind, call.peer); }
  /// What the peers need to know of this rank, once it is lost to them.
  [[nodiscard]] health::FinishedCounts finished() const;

  /// Each of these fails the communicator, and throws, if the call needs a lost rank. A new call
  /// might otherwise end without ever waiting. `collective` is as in `ScheduledCall`.
  void check_new(const Call& call, std::uint64_t collective) const;
  void check_blocked(const ScheduledCall& scheduled, Clock::time_point now);
  /// Whether a message that the lost `rank` has sent may still be on its way.
  bool may_yet_deliver(int rank, Clock::time_point now);

 private:
  /// Nothing if the rank has not said, and the other ranks cannot tell.
  [[nodiscard]] std::optional<bool> has_done_its_part(int rank, const Call& call,
                                                      std::uint64_t collective) const;
  bool needs(const ScheduledCall& scheduled, int rank, Clock::time_point now);
  /// Whether nothing more will come from `rank`, which has been awaited since `since`.
  bool has_gone_silent(int rank, bool owes_data, Clock::time_point since, Clock::time_point now);

  /// How long the network may be quiet while data from a dead rank is still on its way.
  [[nodiscard]] Seconds longest_gap() const;

  const MultihostContext& context_;
  Position done_ = Position::start(context_.monitor.size());
  /// By rank: when a call was first found waiting for it after its loss.
  std::map<int, Clock::time_point> awaited_since_;
};

}  // namespace allfold::multihost

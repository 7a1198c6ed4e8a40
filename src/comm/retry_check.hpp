// A call may finish on some ranks and fail on others. If each then repeats its own failed step on
// the communicator that `shrink` makes, the data of different steps meet, with equal signatures.
// So the survivors compare how far they got, and such a first call is refused.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "allfold/communicator.hpp"
#include "core/backend.hpp"
#include "core/call.hpp"
#include "health/monitor.hpp"

namespace allfold::comm {

class CommunicatorState;

/// The communicators that were split from one, directly or not. A program may run its steps on
/// those, and shrink only their ancestor, whose own calls then show nothing of how far it got.
/// Any thread may call it.
class Descendants {
 public:
  /// What the check on retries needs of some communicators.
  struct Trace {
    void add(const health::Monitor& monitor);

    /// Whether a lost or late rank has failed one.
    bool was_interrupted = false;
    /// Of their latest calls.
    std::vector<Signature> signatures;
  };

  void add(std::weak_ptr<const CommunicatorState> state);
  /// One is about to end.
  void keep_trace(const health::Monitor& monitor);
  [[nodiscard]] Trace trace() const;

 private:
  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<const CommunicatorState>> states_;
  Trace of_ended_;
};

/// The communicators that are split from the new one share it, so any thread may call it.
class RetryCheck {
 public:
  /// What a rank brings from the communicator that it shrinks.
  struct ParentHistory {
    int rank = 0;
    /// The survivors, ascending.
    std::vector<int> members;
    bool has_failed = false;
    bool descendant_failed = false;
    std::uint64_t last_finished_call = 0;
    Position position;
    /// On it and on its descendants.
    std::vector<Signature> latest_calls;
    /// That communicator's own check, if the ranks may still be at different steps.
    std::shared_ptr<const RetryCheck> earlier;
  };

  /// What each survivor tells all others.
  struct SurvivorProgress {
    std::uint64_t collectives;
    std::uint64_t last_finished_call;
    Signature failed_collective;
    /// These add up to 0 if every message between survivors that was sent was also received.
    std::uint64_t message_balance;
    std::uint8_t has_failed;
    std::uint8_t failed_in_message;
    std::uint8_t has_messages;
    std::uint8_t was_out_of_step;
    std::uint8_t descendant_failed;
  };

  static SurvivorProgress progress_of(const ParentHistory& history);
  RetryCheck(const ParentHistory& history, const std::vector<SurvivorProgress>& all);

  [[nodiscard]] const std::vector<Survivor>& survivors() const { return survivors_; }
  /// Whether `check` may yet refuse a call.
  [[nodiscard]] bool is_armed() const { return is_armed_.load(); }
  /// The error for a retry. Any other collective that carries data is taken to bring the ranks back
  /// into step, and ends the check.
  std::optional<Error> check(const Call& call, std::uint64_t number);

 private:
  void choose_suspects(const ParentHistory& history, const std::vector<SurvivorProgress>& all,
                       bool is_exact);

  std::vector<Survivor> survivors_;
  std::atomic<bool> is_armed_{false};
  /// The collectives with which a step may begin.
  std::vector<Signature> suspects_;
  bool suspects_messages_ = false;
  std::size_t old_ranks_ = 0;
  std::string reason_;
  std::vector<int> ranks_;
};

}  // namespace allfold::comm

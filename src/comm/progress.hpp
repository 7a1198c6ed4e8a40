// Counts the calls that have finished, as the program sees them: a group finishes as a whole or not
// at all, since the program would repeat it as a whole.
#pragma once

#include <memory>
#include <vector>

#include "core/backend.hpp"
#include "core/call.hpp"
#include "core/completion.hpp"

namespace allfold::comm {

/// For the holder of a communicator's call lock. It is told of each call once, in the order of
/// their numbers.
class CallProgress {
 public:
  explicit CallProgress(int ranks = 0) : done_(Position::start(ranks)) {}

  [[nodiscard]] std::uint64_t calls() const { return calls_; }

  void finish(const Call& call) {
    ++calls_;
    if (!call.is_unordered_capture()) done_.count(call.kind, call.peer);
  }
  /// Only the first call or group that fails shows how far the program got.
  void fail(const Call& call) {
    fail_in_group(call);
    end_failed_group();
  }
  void fail_in_group(const Call& call) {
    ++calls_;
    if (!has_failed_) note_unfinished(done_, calls_, call.signature);
  }
  void end_failed_group() { has_failed_ = true; }
  /// For a call that finishes if and when `completion` does, or has finished if that is null.
  /// It also numbers the completion's burst.
  void follow(const Call& call, const std::shared_ptr<Completion>& completion);

  /// Calls that are still under way count as not finished.
  [[nodiscard]] Position position();

 private:
  struct AsyncCall {
    std::shared_ptr<Completion> completion;
    std::uint64_t number;
    Signature signature;
    int peer;
  };

  static void note_unfinished(Position& position, std::uint64_t number, const Signature& signature);
  void collect_finished();

  std::uint64_t calls_ = 0;
  bool has_failed_ = false;
  Position done_;
  std::vector<AsyncCall> pending_;
  std::size_t next_collection_ = 1;
  /// The numbers of the latest burst's first and last call.
  std::uint64_t burst_first_ = 0;
  std::uint64_t burst_last_ = 0;
  std::shared_ptr<std::atomic<bool>> is_burst_over_ = std::make_shared<std::atomic<bool>>(true);
};

}  // namespace allfold::comm

// Counts the calls that have finished, as the program sees them: a group finishes as a whole or not
// at all, since the program would repeat it as a whole.
#pragma once

#include <vector>

#include "allfold/group.hpp"
#include "core/call.hpp"
#include "core/position.hpp"

namespace allfold::comm {

/// For the holder of a communicator's turn. It is told of each call once, in the order of their
/// numbers.
class Progress {
 public:
  explicit Progress(int ranks = 0) : done_(Position::start(ranks)) {}

  [[nodiscard]] std::uint64_t calls() const { return calls_; }

  void finish(const Call& call) {
    ++calls_;
    if (!call.is_unordered_capture()) done_.count(call.kind, call.peer);
  }
  /// Only the first call or group that fails shows how far the program got.
  void miss(const Call& call) {
    miss_in_group(call);
    end_missed_group();
  }
  void miss_in_group(const Call& call) {
    ++calls_;
    if (!has_missed_) miss(done_, calls_, call.signature);
  }
  void end_missed_group() { has_missed_ = true; }
  /// For a call that finishes if and when `request` does.
  void follow(const Call& call, const Request& request);

  /// Calls that are still under way count as not finished.
  [[nodiscard]] Position position();

 private:
  struct Pending {
    Request request;
    std::uint64_t number;
    Signature signature;
    int peer;
  };

  static void miss(Position& position, std::uint64_t number, const Signature& signature);
  void settle();

  std::uint64_t calls_ = 0;
  bool has_missed_ = false;
  Position done_;
  std::vector<Pending> pending_;
  std::size_t next_settling_ = 1;
};

}  // namespace allfold::comm

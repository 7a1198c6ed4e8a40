// The communicators that were split from one, directly or not. A program may run its steps on
// those, and shrink only their ancestor, whose own calls then show nothing of how far it got.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "health/monitor.hpp"

namespace allfold::comm {

class CommunicatorState;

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
  std::vector<std::weak_ptr<const CommunicatorState>> members_;
  Trace of_ended_;
};

}  // namespace allfold::comm

// A rank shows that it lives by holding a POSIX record lock on its byte of the board's file. The
// kernel drops it when the process ends. Unlike a socket it is not inherited by a forked child;
// unlike a pid it works across namespaces, and needs no permission over the other process.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

namespace allfold::health {

class LivenessLock {
 public:
  LivenessLock() = default;
  LivenessLock(const LivenessLock&) = delete;
  LivenessLock& operator=(const LivenessLock&) = delete;
  ~LivenessLock();

  /// Takes the lock; from then on the process may close no descriptor of that file. `left` is set
  /// when this object is destroyed or the process exits in good order.
  void take(int fd, int rank, std::atomic<std::uint32_t>& left);

 private:
  std::atomic<std::uint32_t>* left_ = nullptr;
};

/// The pid that holds a rank's lock (0 if it has none in this namespace), or nothing if no process
/// does. A process does not see its own locks.
std::optional<int> find_lock_holder(int fd, int rank);

}  // namespace allfold::health

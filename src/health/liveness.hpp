// A rank shows that it lives by holding a POSIX record lock on its byte of the board's file. The
// kernel drops it when the process ends. Unlike a socket it is not inherited by a forked child;
// unlike a pid it works across namespaces, and needs no permission over the other process.
#pragma once

#include <atomic>
#include <cstdint>

#include "bootstrap/shared_memory.hpp"

namespace allfold::health {

class LivenessLock {
 public:
  LivenessLock() = default;
  LivenessLock(const LivenessLock&) = delete;
  LivenessLock& operator=(const LivenessLock&) = delete;
  ~LivenessLock();

  /// Takes the lock; from then on the process may close no descriptor of that file. `left` is set
  /// when this object is destroyed or the process exits in good order.
  void take(const bootstrap::SharedMemory& board, int rank, std::atomic<std::uint32_t>& left);

 private:
  std::atomic<std::uint32_t>* left_ = nullptr;
};

}  // namespace allfold::health

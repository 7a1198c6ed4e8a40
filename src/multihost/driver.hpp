// The threads that keep engines going: a caller's, or one in the background.
#pragma once

#include <condition_variable>
#include <functional>
#include <span>
#include <thread>

#include "multihost/engine.hpp"

namespace allfold::multihost {

/// Advances the engines until `done`. Throws what that, or an interrupt, throws.
void drive(std::span<MultihostEngine* const> engines, const std::function<bool()>& done);

/// Starts its thread at the first `wake`.
class BackgroundDriver {
 public:
  explicit BackgroundDriver(MultihostEngine& engine) : engine_(engine) {}
  BackgroundDriver(const BackgroundDriver&) = delete;
  BackgroundDriver& operator=(const BackgroundDriver&) = delete;
  ~BackgroundDriver() { finish(); }

  /// Returns once the engine has no call left, and the thread has ended.
  void finish();
  /// After a call has been submitted. One thread at a time.
  void wake();

 private:
  void run();

  MultihostEngine& engine_;
  std::mutex mutex_;
  std::condition_variable woken_;
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace allfold::multihost

// Waiting for peers: spin, then yield, then sleep, and now and then ask why it takes so long.
#pragma once

#include <atomic>
#include <span>

#include "cpu/engine.hpp"
#include "util/clock.hpp"

namespace allfold::cpu {

/// A call that has been started.
struct Job {
  void resume() {
    since = {};
    task.resume();
  }

  Engine* engine = nullptr;
  const Call* call = nullptr;
  Task task{};
  /// When it was first seen to be blocked; unset until then.
  Clock::time_point since{};
};

/// Serves one thread for a run of calls.
class Waiter {
 public:
  /// `news`, if there is one, ends a wait when it is set; whoever sets it wakes the rank.
  explicit Waiter(const std::atomic<bool>* news = nullptr) : news_(news) {}

  /// Returns once one of the jobs can be resumed. Throws the failure of a job's communicator.
  void wait(std::span<Job* const> jobs);
  /// For a thread that is too busy with some jobs ever to wait for the others.
  void keep_watch(std::span<Job* const> jobs);

 private:
  [[nodiscard]] bool has_work(std::span<Job* const> jobs) const;
  bool spin(std::span<Job* const> jobs) const;
  void idle(std::span<Job* const> jobs);

  const std::atomic<bool>* news_;
  std::int64_t next_watch_ = 0;
};

}  // namespace allfold::cpu

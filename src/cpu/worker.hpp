// Runs one rank's non-blocking calls, on a thread of the process's pool for as long as it has any.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "core/completion.hpp"
#include "cpu/engine.hpp"
#include "util/thread_pool.hpp"

namespace allfold::cpu {

class BackgroundWorker {
 public:
  explicit BackgroundWorker(CpuEngine& engine) : engine_(engine) {}
  BackgroundWorker(const BackgroundWorker&) = delete;
  BackgroundWorker& operator=(const BackgroundWorker&) = delete;
  /// Finishes the pending calls first.
  ~BackgroundWorker();

  /// While this is true, the engine is the worker's.
  [[nodiscard]] bool busy() const { return pending_.load(std::memory_order_acquire) != 0; }
  /// The call is one part of `completion`.
  void submit(const Call& call, std::shared_ptr<Completion> completion);
  /// Waits until it is not busy. An interrupt may end the wait, if `interruptible`.
  void drain(bool interruptible);

 private:
  struct BackgroundCall {
    Call call;
    std::shared_ptr<Completion> completion;
  };

  void serve();
  void finish(const BackgroundCall& background, const std::exception_ptr& failure);

  CpuEngine& engine_;
  std::atomic<std::size_t> pending_{0};
  /// The inbox is not empty.
  std::atomic<bool> has_new_calls_{false};
  std::mutex mutex_;
  std::condition_variable drained_;
  std::vector<std::shared_ptr<BackgroundCall>> inbox_;
  bool has_thread_ = false;
  /// Null until the first call.
  std::shared_ptr<ThreadPool> pool_;
};

}  // namespace allfold::cpu

// Advances many calls on one thread. Each rank has a queue for each `Call::queue_key`.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <list>
#include <memory_resource>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/waiter.hpp"

namespace allfold::cpu {

/// Runs one call to its end. If it throws, it has failed the communicator.
void run_alone(CpuEngine& engine, const Call& call);

/// The same for a few calls of one rank, none of which must follow another. It spares a small
/// exchange the executor's lists, which would double its time.
bool can_start_together(std::span<const Submission> calls);
void run_together(CpuEngine& engine, std::span<const Submission> calls);

class Executor {
 public:
  /// Told once of a call's end, with its failure or null.
  using OnEnd = std::function<void(const std::exception_ptr&)>;

  explicit Executor(std::pmr::memory_resource* memory,
                    const std::atomic<bool>* has_new_calls = nullptr)
      : has_new_calls_(has_new_calls), waiter_(has_new_calls), queues_(memory), blocked_(memory) {
    constexpr std::size_t usual_most = 4;
    queues_.reserve(usual_most);
  }

  /// `call` must last until it has ended.
  void add(CpuEngine& engine, const Call& call, OnEnd on_end = nullptr);

  /// Runs until all calls have ended, or `has_new_calls` is set. A failure ends every call that is
  /// left, fails their communicators and is thrown.
  void run();

  [[nodiscard]] bool idle() const { return queues_.empty(); }

 private:
  struct WaitingCall {
    const Call* call;
    OnEnd on_end;
  };

  struct CallQueue {
    int key;
    /// The front entry's.
    ActiveCall active;
    std::pmr::list<WaitingCall> entries;
  };

  /// As far as it can go without waiting.
  bool advance(CallQueue& queue) const;
  void cut_short(const std::exception_ptr& thrown, const CpuEngine* culprit);

  const std::atomic<bool>* has_new_calls_;
  Waiter waiter_;
  /// It has been given a receive since it was last idle.
  bool receives_ = false;
  std::pmr::vector<CallQueue> queues_;
  std::pmr::vector<ActiveCall*> blocked_;
};

}  // namespace allfold::cpu

// Waiting for peers: spin, then yield, then sleep, and now and then ask why it takes so long.
#pragma once

#include <atomic>
#include <span>

#include "cpu/engine.hpp"
#include "util/clock.hpp"

namespace allfold::cpu {

/// Waking a sleeping core takes some 60 µs, so a rank stays awake through many times that.
inline constexpr std::chrono::microseconds time_awake{1000};
inline constexpr std::chrono::microseconds time_spinning{20};

/// Between two polls.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  // `yield` takes no time on a core that has one thread.
  asm volatile("isb");
#endif
}

/// Spinning would only keep such a rank from running. It also posts this rank's core for the
/// others.
bool awaits_rank_on_own_core(const CpuEngine& engine, const Condition& condition);

/// A call that has been started.
struct ActiveCall {
  void resume() {
    if (since != Clock::time_point{}) {
      engine->counters.end_wait(*call, to_nanoseconds(since), now_nanoseconds());
      since = {};
    }
    coroutine.resume();
  }

  CpuEngine* engine = nullptr;
  const Call* call = nullptr;
  CallCoroutine coroutine{};
  /// When it was first seen to be blocked; unset until then.
  Clock::time_point since{};
};

/// Serves one thread for a run of calls.
class Waiter {
 public:
  /// `has_new_calls`, if there is one, ends a wait when it is set; whoever sets it wakes the rank.
  explicit Waiter(const std::atomic<bool>* has_new_calls = nullptr)
      : has_new_calls_(has_new_calls) {}

  /// Returns once one of the calls can be resumed. Throws the failure of a call's communicator.
  void wait(std::span<ActiveCall* const> calls);
  /// For a thread that is too busy with some calls ever to wait for the others.
  void inspect_if_due(std::span<ActiveCall* const> calls);

 private:
  [[nodiscard]] bool has_new_calls() const {
    return has_new_calls_ != nullptr && has_new_calls_->load();
  }
  [[nodiscard]] bool has_work(std::span<ActiveCall* const> calls) const;
  bool spin(std::span<ActiveCall* const> calls) const;
  void idle(std::span<ActiveCall* const> calls);

  const std::atomic<bool>* has_new_calls_;
  std::int64_t next_inspection_ = 0;
};

/// Waits as a `Waiter` does for one call.
void wait_until(CpuEngine& engine, const Call& call, const Condition& condition);

/// The same for a call that has no coroutine, with the first polls inline. Each of those also
/// prefetches `payload`, which then arrives with the flag and not after it.
[[gnu::always_inline]] inline void block_until(CpuEngine& engine, const Call& call,
                                               const Condition& condition,
                                               std::span<const std::byte> payload = {}) {
  constexpr int inline_polls = 32;
  for (int polls = engine.topology.oversubscribed ? 0 : inline_polls;; relax()) {
    for (std::size_t at = 0; at < payload.size(); at += plan::shortest_cache_line)
      __builtin_prefetch(&payload[at]);
    if (condition.met()) return;
    if (polls-- == 0) return wait_until(engine, call, condition);
  }
}

}  // namespace allfold::cpu

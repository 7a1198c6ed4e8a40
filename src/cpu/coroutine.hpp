// A call in progress is a coroutine that stops wherever it needs a peer. So one thread can advance
// many calls, on many ranks, and each algorithm still reads from top to bottom.
#pragma once

#include <atomic>
#include <coroutine>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <new>
#include <utility>

namespace allfold::cpu {

/// Recycles the frames of one rank's coroutines: malloc would be a sixth of a small call.
class FramePool {
 public:
  FramePool() = default;
  FramePool(const FramePool&) = delete;
  FramePool& operator=(const FramePool&) = delete;
  ~FramePool() {
    while (free_ != nullptr) operator delete(std::exchange(free_, free_->next));
  }

  void* take(std::size_t bytes) {
    if (free_ == nullptr || free_->bytes < bytes) {
      if (free_ != nullptr) operator delete(std::exchange(free_, free_->next));
      return new (operator new(sizeof(FrameHeader) + bytes)) FrameHeader{this, nullptr, bytes} + 1;
    }
    return std::exchange(free_, free_->next) + 1;
  }

  static void give_back(void* frame) {
    FrameHeader* header = static_cast<FrameHeader*>(frame) - 1;
    header->next = std::exchange(header->pool->free_, header);
  }

 private:
  /// The frame follows it.
  struct alignas(std::max_align_t) FrameHeader {
    FramePool* pool;
    FrameHeader* next;
    std::size_t bytes;
  };

  FrameHeader* free_ = nullptr;
};

/// Counts up from the first epoch. At 64 bits it never wraps.
using Counter = std::atomic<std::uint64_t>;

/// That the counters of some consecutive ranks have all reached `target`.
struct Condition {
  [[nodiscard]] bool reached_by(int index) const {
    const auto* counter = reinterpret_cast<const std::byte*>(first) + std::size_t{stride} * index;
    return reinterpret_cast<const Counter*>(counter)->load(std::memory_order_acquire) >= target;
  }
  [[nodiscard]] bool met() const {
    // No early exit: the cache misses overlap.
    bool all = true;
    for (int index = 0; index < ranks; ++index) all &= reached_by(index);
    return all;
  }
  [[nodiscard]] bool awaits(int rank) const {
    return rank >= first_rank && rank < first_rank + ranks && !reached_by(rank - first_rank);
  }

  const Counter* first = nullptr;
  std::uint64_t target = 0;
  int first_rank = 0;
  int ranks = 1;
  /// Bytes from one rank's counter to the next one's.
  std::uint32_t stride = 0;
  /// Whether the call will need all these ranks again.
  bool more_follow = false;
};

/// Awaiting this lets the thread's other calls run.
struct Yield {};

/// It runs from its creation up to its first unmet `co_await Condition`.
class CallCoroutine {
 public:
  struct promise_type {
    struct Awaiter {
      [[nodiscard]] bool await_ready() const { return condition.met(); }
      void await_suspend(std::coroutine_handle<>) const {}
      void await_resume() const {}

      const Condition& condition;
    };

    /// Every algorithm's first argument is the engine.
    template <class FirstArgument, class... Rest>
    static void* operator new(std::size_t bytes, FirstArgument& engine, const Rest&... /*rest*/) {
      return engine.frames.take(bytes);
    }
    static void operator delete(void* frame) { FramePool::give_back(frame); }

    CallCoroutine get_return_object() { return CallCoroutine{Handle::from_promise(*this)}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { thrown = std::current_exception(); }
    Awaiter await_transform(const Condition& next) {
      // Field by field: a wider copy would wait for the stores that have just built it.
      condition.first = next.first;
      condition.target = next.target;
      condition.first_rank = next.first_rank;
      condition.ranks = next.ranks;
      condition.stride = next.stride;
      condition.more_follow = next.more_follow;
      return {condition};
    }
    std::suspend_always await_transform(Yield /*yield*/) {
      condition = {.ranks = 0};
      return {};
    }

    Condition condition;
    std::exception_ptr thrown;
  };

  CallCoroutine() = default;
  CallCoroutine(CallCoroutine&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  CallCoroutine& operator=(CallCoroutine&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~CallCoroutine() {
    if (handle_) handle_.destroy();
  }

  [[nodiscard]] bool started() const { return static_cast<bool>(handle_); }
  /// Throws what the call threw.
  [[nodiscard]] bool finished() const {
    if (!handle_.done()) return false;
    if (handle_.promise().thrown) std::rethrow_exception(handle_.promise().thrown);
    return true;
  }
  [[nodiscard]] const Condition& condition() const { return handle_.promise().condition; }
  /// Once the condition is met.
  void resume() const { handle_.resume(); }

 private:
  using Handle = std::coroutine_handle<promise_type>;

  explicit CallCoroutine(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace allfold::cpu

// What a Request waits for.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/burst.hpp"
#include "util/clock.hpp"
#include "util/process.hpp"

namespace allfold {

/// Done when each of its parts has finished. It keeps the first failure.
class Completion {
 public:
  using Callback = std::function<void(std::exception_ptr)>;

  explicit Completion(std::size_t parts) : parts_(parts) {}

  /// Callbacks run on another thread, so they never hold up the caller's next piece of work.
  void finish_part(const std::exception_ptr& failure);

  [[nodiscard]] bool done() const;
  /// False if the deadline came first. Throws the failure, or what an interrupt throws.
  bool wait_until(Clock::time_point deadline) const;
  void on_done(Callback callback);
  /// For a thread that drives the calls itself.
  void set_awaited_throughout() { awaited_since_.store(1, std::memory_order_relaxed); }
  /// When the program first blocked for it, in nanoseconds, or 0.
  [[nodiscard]] std::int64_t awaited_since() const { return awaited_since_.load(); }
  /// Before the program gets it. `is_over` is set when the program waits for this, asks about it or
  /// attaches a callback.
  void join_burst(const BurstPlace& place, const std::shared_ptr<std::atomic<bool>>& is_over);
  void end_bursts() const;
  [[nodiscard]] BurstPlace burst_place() const { return {burst_.load(), ready_.load()}; }

 private:
  void refuse_after_fork() const;

  const std::uint64_t process_ = process_token();
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  mutable std::atomic<std::int64_t> awaited_since_{0};
  std::atomic<std::uint64_t> burst_{0};
  std::atomic<std::int64_t> ready_{0};
  /// One for each of its communicators.
  std::vector<std::shared_ptr<std::atomic<bool>>> burst_ends_;
  std::size_t parts_;
  std::exception_ptr failure_;
  std::vector<Callback> callbacks_;
};

}  // namespace allfold

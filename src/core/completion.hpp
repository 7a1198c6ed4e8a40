// What a Request waits for.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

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

 private:
  void refuse_after_fork() const;

  const std::uint64_t process_ = process_token();
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  std::size_t parts_;
  std::exception_ptr failure_;
  std::vector<Callback> callbacks_;
};

}  // namespace allfold

// Calls that progress together, and calls that do not block.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <utility>

#include "allfold/export.hpp"

namespace allfold {

class Completion;

/// Calls that run in the background. Their buffers must outlive them; dropping a request does
/// not cancel it. GPU calls count as done once they are on their streams.
class ALLFOLD_API Request {
 public:
  /// A request that is already done.
  Request() = default;
  explicit Request(std::shared_ptr<Completion> completion) : completion_(std::move(completion)) {}

  /// Whether every call has finished or failed. Never waits or throws.
  [[nodiscard]] bool done() const;
  /// Waits until done; throws the failure, if there was one.
  void wait() const;
  /// The same, but returns false if `limit` passes first. The calls carry on.
  [[nodiscard]] bool wait_for(std::chrono::duration<double> limit) const;
  /// Runs `callback` once, with the failure or null: at once if done, else on a library thread,
  /// where it may start more calls but must not wait for any, or throw.
  void on_done(std::function<void(std::exception_ptr)> callback) const;

 private:
  friend class Adapter;

  [[nodiscard]] Completion& noticed() const;

  std::shared_ptr<Completion> completion_;
};

/// Until the matching end, this thread's calls on any communicator are checked and queued.
/// Groups nest; only the outermost end runs the calls, all at once.
ALLFOLD_API void group_start();
ALLFOLD_API void group_end();
/// Ends the outermost group without waiting for its CPU calls.
[[nodiscard]] ALLFOLD_API Request group_end_async();
/// Ends the innermost group and forgets the calls queued in it.
ALLFOLD_API void group_discard() noexcept;
/// How many groups this thread has open.
ALLFOLD_API int group_depth();

namespace detail {
template <class Calls>
void queue_calls(Calls&& calls) {
  group_start();
  try {
    std::forward<Calls>(calls)();
  } catch (...) {
    group_discard();
    throw;
  }
}
}  // namespace detail

/// Runs the calls that `calls()` makes as one group. If it throws, none of them runs.
template <class Calls>
void group(Calls&& calls) {
  detail::queue_calls(std::forward<Calls>(calls));
  group_end();
}

/// The non-blocking form of any call: `auto request = async([&] { comm.all_reduce(x, Op::sum); })`.
template <class Calls>
[[nodiscard]] Request async(Calls&& calls) {
  detail::queue_calls(std::forward<Calls>(calls));
  return group_end_async();
}

}  // namespace allfold

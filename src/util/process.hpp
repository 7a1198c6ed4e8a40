// Facts about this process.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <span>
#include <thread>

namespace allfold {

namespace detail {
extern std::atomic<std::uint64_t> process_token;
std::uint64_t make_process_token();
}  // namespace detail

/// Random, never 0, and new in a forked child. Unlike a pid it is unique across PID namespaces.
inline std::uint64_t process_token() {
  const std::uint64_t token = detail::process_token.load(std::memory_order_relaxed);
  return token != 0 ? token : detail::make_process_token();
}

/// The one `T` of this process. It is never destroyed, so threads may use it during exit, and a
/// forked child gets a fresh one, since a lock in the old one may be held for ever.
template <class T>
T& per_process() {
  struct Instance {
    std::uint64_t owner;
    Instance* inherited;  // Keeps the parent's reachable, for leak checkers.
    T value{};
  };
  static std::atomic<Instance*> current{nullptr};
  const std::uint64_t token = process_token();
  Instance* seen = current.load(std::memory_order_acquire);
  if (seen != nullptr && seen->owner == token) return seen->value;
  auto* made = new Instance{token, seen};
  if (current.compare_exchange_strong(seen, made, std::memory_order_acq_rel)) return made->value;
  delete made;
  return seen->value;
}

/// A value with the mutex that guards it, such as a table that `per_process` holds.
template <class T>
struct Guarded {
  std::mutex mutex;
  T value{};
};

void fill_random(std::span<std::byte> bytes);
std::uint64_t random_word();

/// Starts a thread that takes none of the application's signals. Throws ResourceError.
std::thread start_thread(const char* name, std::function<void()> body);

/// Runs the check given to `set_interrupt_check`, which may throw anything. Every wait on a
/// caller's thread runs it each `inspection_period`. It does nothing on `start_thread`'s threads.
void check_interrupt();

}  // namespace allfold

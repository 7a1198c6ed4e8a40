// What the API needs from one kind of hardware.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "allfold/error.hpp"
#include "allfold/hold.hpp"
#include "allfold/options.hpp"
#include "core/call.hpp"
#include "core/position.hpp"

namespace allfold {

namespace bootstrap {
class Bootstrap;
}

/// One rank's engine. One thread at a time calls it, except where noted. Its destructor finishes
/// pending work (which a failure cuts short) and needs no peer.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// Throws InvalidArgumentError, naming `argument`, unless this back end can use the memory.
  virtual void check_buffer(const char* argument, const void* data, std::size_t bytes) = 0;
  /// The same for a call on `stream`.
  virtual void check_buffer_on(Stream /*stream*/, const char* argument, const void* data,
                               std::size_t bytes) {
    check_buffer(argument, data, bytes);
  }
  /// For `Call::capture`. Nothing if that cannot be told; `run` then says why.
  [[nodiscard]] virtual std::optional<std::uint64_t> find_capture(Stream /*stream*/) const {
    return std::nullopt;
  }
  /// Runs a call outside any group. If it throws, the API fails the communicator, except for
  /// InvalidArgumentError and UsageError, which promise that no peer has seen the call.
  virtual void run(const Call& call) = 0;
  /// Returns once every call handed over has finished or been cut short by a failure.
  virtual void drain() = 0;
  /// The monitor has just failed on this rank's own account: wake whatever waits. Any thread.
  virtual void notice_failure() noexcept = 0;
  /// As `Communicator::hold_failed_calls`. Any thread.
  virtual void set_hold(const HoldWatcher& /*watcher*/) {}
  /// After `drain`. Nothing where every call has finished or failed by the time that it returns.
  [[nodiscard]] virtual std::optional<Position> position() { return std::nullopt; }
  /// The GPU memory that `suspend` frees. If there is none, no rank calls the next two. Any thread.
  [[nodiscard]] virtual std::size_t gpu_memory_bytes() const { return 0; }
  /// Collective, once every rank has drained.
  virtual void suspend(bootstrap::Bootstrap& /*bootstrap*/) {}
  /// Collective. If a rank lacks the memory, all return the same error and stay suspended.
  [[nodiscard]] virtual std::optional<Error> resume(bootstrap::Bootstrap& /*bootstrap*/) {
    return std::nullopt;
  }
  /// Any thread. Only asked of the CPU.
  [[nodiscard]] virtual bool has_message(int /*peer*/) const { return false; }
  /// Likewise: whether a message that `peer` sent before it was lost may still be on its way.
  [[nodiscard]] virtual bool may_yet_deliver(int /*peer*/) const { return false; }
  /// Any thread.
  [[nodiscard]] virtual Choice last_choice() const = 0;
};

/// One call of a group. Each back end has a function that runs a span of its own, in issue order.
struct Submission {
  Backend* backend = nullptr;
  Call call;
};

}  // namespace allfold

// All that the API needs from one kind of hardware.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "allfold/error.hpp"
#include "allfold/hold.hpp"
#include "allfold/options.hpp"
#include "core/call.hpp"
#include "core/completion.hpp"

namespace allfold {
namespace bootstrap {
class Bootstrap;
}
namespace health {
struct ShrinkRequest;
struct SplitRequest;
}  // namespace health

/// A group's calls reach the back ends in this order. Those that can hold up the caller come last.
enum class BackendKind : std::uint8_t { gpu, cpu, cpu_across_hosts };
inline constexpr std::size_t backend_kinds = 3;

/// How far a rank got before its communicator failed.
struct Position {
  /// The collectives that finished, replays of graphs included.
  std::uint64_t collectives = 0;
  /// The messages that finished, by peer.
  std::vector<std::uint64_t> sent;
  std::vector<std::uint64_t> received;
  /// The number of the first call that did not finish, or 0 if all did.
  std::uint64_t failed_call = 0;
  /// The first collective that did not finish; its kind is `none` if all did.
  Signature failed_collective{};

  static Position start(int ranks) {
    return {.sent = std::vector<std::uint64_t>(ranks),
            .received = std::vector<std::uint64_t>(ranks)};
  }
  /// Adds a call that has finished.
  void count(CallKind kind, int peer) {
    ++(kind == CallKind::send ? sent[peer] : kind == CallKind::recv ? received[peer] : collectives);
  }
};

class Backend;

/// One call of a group.
struct Submission {
  Backend* backend;
  const Call* call;
};

/// One rank's end of a communicator, or of a team of its ranks (health/team.hpp). One thread at a
/// time calls it, except where noted. Its destructor finishes pending work, which a failure cuts
/// short, and needs no peer.
///
/// A call on a smaller team is a part of one of the communicator's calls. It has that call's number
/// and is not recorded by itself, since the monitor compares the recorded calls of all ranks.
class Backend {
 public:
  explicit Backend(BackendKind kind) : kind_(kind) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] BackendKind kind() const { return kind_; }

  // Buffers.

  /// Throws InvalidArgumentError, naming `argument`, unless this back end can use the memory.
  /// `stream` is that of the call which would use it, or null.
  virtual void check_buffer(const char* argument, const void* data, std::size_t bytes,
                            const Stream* stream) = 0;
  /// As `Communicator::register_buffer`. Null if there is nothing to keep.
  [[nodiscard]] virtual std::shared_ptr<void> register_buffer(
      const void* /*data*/, const std::shared_ptr<const void>& /*owner*/) {
    return nullptr;
  }

  // Calls.

  /// The two hooks run once each for every call whose arguments are valid, alone or in a group,
  /// even on a communicator that has failed. A group runs them when it ends.
  ///
  /// At `begin_call` the call has no number, and no peer has seen it. This is where its stream is
  /// checked: an exception refuses the call, and leaves the communicator usable.
  virtual void begin_call(Call& /*call*/) {}
  /// Runs just before the caller returns or throws, so a non-blocking call may still be running.
  virtual void end_call(const Call& /*call*/, bool /*throws*/) noexcept {}

  /// Runs a call outside any group. If it throws, the API fails the communicator, except for
  /// InvalidArgumentError and UsageError, which promise that no peer has seen the call.
  virtual void run(const Call& call) = 0;
  /// Runs calls side by side. They are in issue order, on back ends of this one's kind. If it
  /// throws, it has refused them all or failed every communicator whose calls it cut short.
  virtual void run_group(std::span<const Submission> calls) = 0;
  /// The same, in the background if this kind can. Null if the caller has nothing to wait for.
  virtual std::shared_ptr<Completion> start_group(std::span<const Submission> calls) {
    run_group(calls);
    return nullptr;
  }
  /// Returns once every call handed over has finished or been cut short by a failure.
  virtual void drain() = 0;

  /// Any thread.
  [[nodiscard]] virtual Choice last_choice() const = 0;
  /// Brings what the rank has posted of its own statistics up to date. Any thread.
  virtual void refresh_statistics() {}
  /// As `Adapter::set_burst` for a GPU.
  virtual void mark_ready(std::uint64_t /*burst*/, Stream /*stream*/) {}
  /// Any thread. Only asked of the CPU.
  [[nodiscard]] virtual bool has_message(int /*peer*/) const { return false; }
  /// Likewise: whether a message that `peer` sent before it was lost may still be on its way.
  [[nodiscard]] virtual bool may_yet_deliver(int /*peer*/) const { return false; }

  // Failures.

  /// The communicator has just failed on this rank's own account: wake whatever waits. Any thread.
  virtual void notice_failure() noexcept = 0;
  /// As `Communicator::hold_failed_calls`. Any thread.
  virtual void set_hold(const HoldWatcher& /*watcher*/) {}
  /// After `drain`. Nothing where every call has finished or failed by the time that it returns.
  [[nodiscard]] virtual std::optional<Position> position() { return std::nullopt; }

  // Membership. All of these are collective.

  virtual void split(const health::SplitRequest& request) = 0;
  virtual void shrink(const health::ShrinkRequest& request) = 0;

  /// The GPU memory that `suspend` frees. If there is none, no rank calls the next two. Any thread.
  [[nodiscard]] virtual std::size_t gpu_memory_bytes() const { return 0; }
  /// Once every rank has drained.
  virtual void suspend(bootstrap::Bootstrap& /*bootstrap*/) {}
  /// If a rank lacks the memory, all return the same error and stay suspended.
  [[nodiscard]] virtual std::optional<Error> resume(bootstrap::Bootstrap& /*bootstrap*/) {
    return std::nullopt;
  }

 private:
  BackendKind kind_;
};

/// For `run_group` and `start_group`, whose back ends are all of the class that implements them.
template <class Implementation>
Implementation& backend_of(const Submission& submission) {
  return static_cast<Implementation&>(*submission.backend);
}

}  // namespace allfold

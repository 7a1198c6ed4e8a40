// What an ncclComm_t stands for.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "allfold/communicator.hpp"
#include "failure.hpp"

namespace allfold::nccl {

/// Objects that have been handed out by number. Any thread may use it.
template <class Value>
class HandleTable {
 public:
  void insert(std::uintptr_t number, Value value) {
    const std::lock_guard lock(mutex_);
    values_.insert_or_assign(number, std::move(value));
  }
  [[nodiscard]] std::optional<Value> find(std::uintptr_t number) const {
    const std::lock_guard lock(mutex_);
    const auto found = values_.find(number);
    return found == values_.end() ? std::nullopt : std::optional{found->second};
  }
  bool erase(std::uintptr_t number) {
    const std::lock_guard lock(mutex_);
    return values_.erase(number) != 0;
  }

 private:
  mutable std::mutex mutex_;
  std::map<std::uintptr_t, Value> values_;
};

struct PreMulSum {
  DataType type;
  ReduceOp op;
};

/// A `Communicator` with NCCL's life cycle. Any thread may call its members.
class Comm {
 public:
  enum class NcclPhase : std::uint8_t {
    joining,
    not_joined,  ///< Set-up failed.
    open,
    /// As `open`, but the caller has dealt with any failure. Lasts until the next call.
    shrunk,
    finalized,
    revoked,
    ended,
  };

  explicit Comm(bool blocking) : blocking_(blocking) {}

  [[nodiscard]] bool blocking() const { return blocking_; }
  [[nodiscard]] NcclPhase phase() const { return phase_.load(); }
  /// False, with no change, if the phase is not `from`.
  bool advance(NcclPhase from, NcclPhase to) { return phase_.compare_exchange_strong(from, to); }

  /// Throws unless set-up has worked.
  Communicator& joined();
  /// The same, and no job of it is in the background.
  Communicator& idle();
  /// The same, and it still takes calls.
  Communicator& open() {
    if (phase() != NcclPhase::open || jobs_.load() != 0) [[unlikely]] {
      reopen();
    }
    return core_;
  }

  [[nodiscard]] bool in_progress() const {
    return jobs_.load() != 0 || phase() == NcclPhase::joining;
  }
  /// That of its latest job, else of its calls.
  [[nodiscard]] std::optional<NcclFailure> failure() const;

  /// For set-up, which passes communicators whose group has not ended, so that they can be aborted.
  /// The bootstrap communicator is on the CPU, and is needed only until set-up ends.
  void adopt(Communicator core);
  void adopt_bootstrap_comm(Communicator bootstrap_comm);
  Communicator& bootstrap_comm() { return bootstrap_comm_; }

  void enter_background() { ++jobs_; }
  void leave_background() { --jobs_; }
  /// Takes the outcome of a job, and ends set-up if that is what it was.
  void conclude(const std::optional<NcclFailure>& outcome);

  /// The caller has dealt with any failure, so a failed call holds its stream no longer.
  void release_streams() const;
  /// A poll has found the failure, so some watchdog may be about to act.
  void note_watchdog() const { *is_watched_ = true; }

  /// Makes whatever waits, on any rank, fail.
  void interrupt();
  /// Frees everything, after pending calls unless `by_force`.
  void end(bool by_force);

  /// Held around each use of the `Communicator` that admits one thread at a time. NCCL's clients
  /// register buffers from one thread while another makes calls.
  std::mutex call_mutex;
  HandleTable<PreMulSum> operators;
  HandleTable<Registration> registrations;

 private:
  void reopen();
  void hold_failed_calls() const;

  const bool blocking_;
  std::atomic<NcclPhase> phase_{NcclPhase::joining};
  std::atomic<int> jobs_{0};
  const std::shared_ptr<std::atomic<bool>> is_watched_ = std::make_shared<std::atomic<bool>>(false);

  mutable std::mutex mutex_;
  /// Each is assigned once, under the mutex, while joining.
  Communicator core_;
  Communicator bootstrap_comm_;
  std::optional<NcclFailure> outcome_;
};

using CommPtr = std::shared_ptr<Comm>;

/// Locks the call mutexes of several communicators. `comms` may have repeats, and must outlive it.
class CallLocks {
 public:
  explicit CallLocks(std::vector<CommPtr>& comms);
  CallLocks(const CallLocks&) = delete;
  CallLocks& operator=(const CallLocks&) = delete;
  ~CallLocks();

 private:
  const std::vector<CommPtr>& comms_;
};

/// A handle is a number that is never used again, so a stale one is refused, and a communicator
/// that one thread aborts lives on until another thread's call has returned.
ncclComm_t make_handle(CommPtr comm);
void drop_handle(ncclComm_t handle);
/// Null if there is none.
CommPtr look_up(ncclComm_t handle);
/// Throws if there is none.
CommPtr find(ncclComm_t handle);

}  // namespace allfold::nccl

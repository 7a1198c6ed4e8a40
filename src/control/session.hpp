// What every rank of a communicator knows about the others, whatever hardware moves the data:
// who is alive, their last calls, who waits for whom, and the first failure.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "allfold/error.hpp"
#include "allfold/types.hpp"
#include "base/clock.hpp"
#include "base/signature.hpp"
#include "control/board.hpp"
#include "control/liveness.hpp"
#include "control/rendezvous.hpp"
#include "control/wait_clock.hpp"

namespace allfold::control {

/// A call that is blocked.
struct Wait {
  std::uint64_t call = 0;
  Signature signature{};
  /// When it last made progress.
  Clock::time_point since;
  /// Whether it needs something from this rank that has not come. Must read fresh state.
  std::function<bool(int rank)> awaits;
  /// Optional, and asked after `awaits`. A cycle of standstills is reported at once.
  std::function<std::optional<Standstill>()> standstill{};
  /// Optional. Takes the place of `awaits` in naming those who are late, once the time is up.
  std::function<bool(int rank)> is_late{};
};

/// One rank's view of the board. Any thread may call it, except `record` and `retract`.
class Session {
 public:
  Session(Rendezvous& rendezvous, Device device, Seconds timeout);
  /// For ranks on several hosts. The board is a private replica, in which the caller enters what
  /// it hears of the others.
  Session(int size, int rank, std::uint64_t job, Device device, Seconds timeout);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  /// Tells the others that this rank has left. That fails only calls that need it.
  ~Session() = default;

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Seconds timeout) { timeout_.store(timeout, std::memory_order_relaxed); }
  /// The same on all ranks, and different for every communicator.
  [[nodiscard]] std::uint64_t job() const { return job_; }
  /// The rank's `process_token()`.
  [[nodiscard]] std::uint64_t process(int rank) const { return processes_[rank]; }
  [[nodiscard]] bool same_process(int rank) const { return process(rank) == process(rank_); }

  /// Enters a call in this rank's history and returns its number.
  std::uint64_t record(const Signature& signature) { return own().history.add(signature); }
  /// Takes back the latest call, which was refused before any peer saw it.
  void retract(const Signature& signature) { own().history.retract(signature); }

  [[nodiscard]] bool failed() const { return board_.header().failure.is_set(); }
  /// The first failure on any rank.
  [[nodiscard]] std::optional<Error> failure() const;
  void throw_if_failed() const {
    if (failed()) [[unlikely]] {
      failure()->raise();
    }
  }

  /// Each of these records a failure for all ranks, unless one came first. If a rank has died,
  /// that is recorded in place of an abort, which is then most likely its consequence.
  void fail(const Error& error) noexcept;
  void fail_mismatch(std::uint64_t call, int rank_a, const Signature& a, int rank_b,
                     const Signature& b);

  /// The slow path of every wait, to be run each `inspection_period`. Shows the wait to
  /// `allfold status`, and records a failure if a rank has died, an awaited rank has left or made
  /// a different call, or the timeout has passed.
  void inspect(const Wait& wait);
  /// The wait that `inspect` showed is over.
  void end_wait();
  /// Records a failure if a rank has died. For calls that can finish without waiting; it looks at
  /// most once each `inspection_period`.
  void look_for_deaths();
  /// Fails the latest call if `rank` has left. For a send, which might otherwise go to nobody.
  void throw_if_left(int rank) {
    if (board_.slot(rank).left.load(std::memory_order_relaxed) != 0) fail_departure(rank);
  }

  [[nodiscard]] Presence presence(int rank) const;
  [[nodiscard]] const Board& board() const { return board_; }

 private:
  [[nodiscard]] RankSlot& own() const { return board_.slot(rank_); }
  [[nodiscard]] std::optional<Error> diagnose(const Wait& wait, const PostedWait& posted,
                                              Seconds waited, Seconds limit) const;
  void take_seat(Device device);
  /// Shows the board to `allfold status`.
  void publish() const;
  void report(const Error& error) noexcept;
  void report_deaths();
  [[nodiscard]] PostedCall latest_call() const;
  void fail_departure(int rank);
  [[nodiscard]] std::vector<int> peers_that_are(Presence presence) const;

  int size_;
  int rank_;
  std::atomic<Seconds> timeout_;
  std::vector<std::uint64_t> processes_;
  std::shared_ptr<SharedMemory> memory_;
  Board board_;
  std::uint64_t job_ = 0;
  bool is_replica_ = false;
  LifeSign life_sign_;
  std::mutex wait_mutex_;
  WaitClock wait_clock_;
  std::atomic<std::int64_t> next_look_{0};
};

}  // namespace allfold::control

// Where a rank's back end counts its calls and reports its waits. Times are in nanoseconds.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/call.hpp"
#include "health/board.hpp"
#include "health/burst_waits.hpp"
#include "health/lateness.hpp"
#include "health/sender_blame.hpp"

namespace allfold::health {

/// How long a global rank has waited on the CPU, in all its communicators. Any thread may call it.
class WaitClock {
 public:
  /// Returns the part of the wait that no other has overlapped.
  std::int64_t add(std::int64_t begin, std::int64_t end);
  [[nodiscard]] std::int64_t read() const { return total_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::int64_t> total_{0};
  std::atomic<std::int64_t> until_{0};
};

/// The time from which a wait of `call` has held the program up. A message in the background does
/// so only once the program waits for it. A collective always counts, as PyTorch waits out of
/// sight.
std::int64_t held_up_from(const Call& call, std::int64_t begin, std::int64_t end);

/// What a rank on one of several hosts has yet to pass on towards rank 0.
struct ArrivalReport {
  /// A message that was late because of its sender, or its receiver.
  struct LateMessage {
    std::int64_t rank;
    std::int64_t nanoseconds;
  };

  std::vector<Arrivals> collectives;
  std::vector<LateMessage> messages;
};

class Counters {
 public:
  /// Across hosts, a collective is compared only if this long has passed since the previous one.
  static constexpr std::int64_t shortest_period = 200'000;
  /// The most collectives, and the most messages, that wait to be passed on.
  static constexpr std::size_t most_unreported = 2048;

  Counters(const Board& board, int rank) : board_(board), rank_(rank) {}

  /// Before the first call.
  void share_clock(std::shared_ptr<WaitClock> clock);
  [[nodiscard]] const std::shared_ptr<WaitClock>& clock() const { return clock_; }

  // These are for the thread that runs the rank's calls.

  void count(const Call& call) {
    add_alone(own_.calls, 1);
    add_alone(own_.bytes, call.bytes);
  }
  void count_capture() { own_.has_captured.store(1, std::memory_order_relaxed); }
  void forget_calls() { own_.calls = own_.bytes = 0; }

  /// For an adapter that makes blocking calls on the program's behalf.
  void set_burst(const BurstPlace& place) {
    adapters_burst_.store(place.burst, std::memory_order_relaxed);
    adapters_ready_.store(place.ready, std::memory_order_relaxed);
  }
  [[nodiscard]] BurstPlace burst_place(const Call& call) const;

  /// For ranks that wait on the CPUs of one host, as a call begins. `key` is as in `WaitEntry`, if
  /// it is a collective.
  void begin(const Call& call, std::uint32_t key) {
    if (!is_point_to_point(call.kind)) key_ = key;
    if (clock_->read() != seen_) [[unlikely]] {
      note_waits_elsewhere(call);
    }
  }
  /// There, before a wait first yields the core. Ranks that share cores yield in every call, so
  /// after a long run of short waits only a sample of these is worth reading the clock for.
  bool should_time_yield() {
    const std::uint32_t run = short_waits_.load(std::memory_order_relaxed);
    if (run < 256 || run % 32 == 0) return true;
    short_waits_.store(run + 1, std::memory_order_relaxed);
    return false;
  }
  /// There, after each wait of that call. Any thread, if it is a message.
  void end_wait(const Call& call, std::int64_t begin, std::int64_t end);
  /// On CPUs across hosts, after each call that leaves the host.
  void end_call(const Call& call, std::uint64_t collective, std::int64_t begin, std::int64_t end);

  // These are for a back end that measures the waits itself. Any thread.

  void add_wait(std::uint32_t key, std::int64_t waited);
  void add_held_up(std::uint32_t key, std::int64_t held_up);
  void add_message_wait(int peer, std::int64_t waited);
  /// Across hosts. `work` is as in `Arrivals`.
  void add_arrival(std::uint64_t collective, std::int64_t waited, std::int64_t work);
  void add_waited_anywhere(std::int64_t waited) { own_.waited_anywhere += waited; }
  void set_replayed(std::uint64_t calls, std::uint64_t bytes);
  /// As `WaitLog::complete_until`.
  void set_complete_until(std::int64_t time);

  /// For gossip, which takes what has been added since.
  ArrivalReport take_report();

 private:
  /// How much less a peer has waited than this rank, which is how much more it has worked.
  struct MessageBalance {
    struct OwnWaits {
      std::int64_t for_peer = 0;
      std::int64_t anywhere = 0;
    };

    std::int64_t balance = 0;
    /// The waits that the peer's counts do not cover yet, and those from before its latest ones.
    OwnWaits newest;
    OwnWaits earlier;
    /// This rank's `waited_anywhere` at its latest wait for the peer.
    std::int64_t own_reading = 0;
    /// The peer's counts.
    std::int64_t waited_anywhere = 0;
    std::uint64_t calls = 0;
  };

  void note_waits_elsewhere(const Call& call);
  /// These two need the lock.
  void log(WaitEntry::Kind kind, std::uint32_t key, std::int64_t nanoseconds);
  std::int64_t settle(int peer, std::int64_t waited);

  const Board board_;
  const int rank_;
  RankCounts& own_ = board_.slot(rank_).counts;
  std::shared_ptr<WaitClock> clock_ = std::make_shared<WaitClock>();
  /// The clock's reading at set-up, and at the latest collective with that one's waits added.
  std::int64_t first_seen_ = 0;
  std::int64_t seen_ = 0;
  std::uint32_t key_ = 0;
  /// How many waits in a row were too short to log, or were not timed.
  std::atomic<std::uint32_t> short_waits_{0};
  /// Across hosts: when the latest collective ended, or 0.
  std::int64_t last_end_ = 0;
  std::atomic<std::uint64_t> adapters_burst_{0};
  std::atomic<std::int64_t> adapters_ready_{0};
  BurstWaits burst_waits_;

  std::mutex mutex_;
  std::uint64_t next_tally_ = 0;
  std::map<int, MessageBalance> balances_;
  SenderBlame sender_blame_;
  ArrivalReport unreported_;
};

}  // namespace allfold::health

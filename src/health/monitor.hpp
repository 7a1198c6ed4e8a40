// What every rank of a communicator knows about the others, whatever hardware moves the data:
// who is alive, their last calls, who waits for whom, and whose communicator has failed.
//
// A mismatch or a timeout fails the communicator on every rank. Any other failure is one rank's
// alone. That rank is then lost, like one that has ended or is cut off, and a lost rank fails only
// the calls that need it.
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
#include "bootstrap/bootstrap.hpp"
#include "core/call.hpp"
#include "core/settings.hpp"
#include "core/signature.hpp"
#include "health/board.hpp"
#include "health/counters.hpp"
#include "health/cuts.hpp"
#include "health/link_meter.hpp"
#include "health/liveness.hpp"
#include "health/survey.hpp"
#include "health/tracer.hpp"
#include "util/clock.hpp"

namespace allfold::health {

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
  /// Optional. Takes the place of `awaits` in telling whether it can end without a lost rank.
  std::function<bool(int rank)> needs{};
};

/// One rank's view of the board. Any thread may call it, except `record` and `retract`.
class Monitor {
 public:
  /// Collective, for ranks on one host.
  Monitor(bootstrap::Bootstrap& bootstrap, Device device, Seconds timeout);
  /// For ranks on several hosts. The board is a private replica, in which the caller enters what
  /// it hears of the others.
  Monitor(int size, int rank, std::uint64_t job, Device device, Seconds timeout);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  /// Tells the others that this rank has left. That fails only calls that need it.
  ~Monitor() { note_failure(); }

  /// During set-up. `file` is null unless calls are traced.
  void observe(std::shared_ptr<TraceFile> file, bool checks_finite);
  /// Whether either of the next two asks anything of a back end.
  [[nodiscard]] bool is_observed() const { return tracer_ || checks_finite_; }
  /// Null unless calls are traced.
  [[nodiscard]] Tracer* tracer() const { return tracer_.get(); }
  /// A trace gets the rank's failure when that is first read, or else here.
  void note_failure() const noexcept;
  [[nodiscard]] bool checks_finite() const { return checks_finite_; }
  /// For the CPU, as a call begins. If its input holds a NaN or an infinity, the call must not go
  /// on, but wait until `inspect` fails it.
  [[nodiscard]] bool passes_finite_check(const Call& call) const;
  [[nodiscard]] Counters& counters() { return counters_; }
  [[nodiscard]] LinkMeter& links() { return links_; }

  void set_name(std::string_view name) const;
  /// The error as the program is to see it, with the group's name and where the ranks are.
  [[nodiscard]] Error named(const Error& error) const;

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Seconds timeout) { timeout_.store(timeout, std::memory_order_relaxed); }
  /// How long the current wait may last before `inspect` names the late ranks: in an error, or in
  /// a warning if there is no timeout. Infinite once that warning has been printed.
  [[nodiscard]] Seconds report_delay() const;
  /// The same on all ranks, and different for every communicator.
  [[nodiscard]] std::uint64_t id() const { return id_; }

  /// Enters a call in this rank's history and returns its number.
  std::uint64_t record(const Signature& signature) { return own().history.add(signature); }
  std::uint64_t record(const Call& call) {
    return call.is_unordered_capture() ? own().history.add_unordered(call.signature)
                                       : record(call.signature);
  }
  /// Takes back the latest call, which was refused before any peer saw it.
  void retract(const Call& call) {
    own().history.retract(call.signature, call.is_unordered_capture());
  }

  [[nodiscard]] PostedCall latest_call() const;

  [[nodiscard]] bool failed() const {
    return failed_.load() || board_.header().shared_failure.load() != 0;
  }
  /// This rank's first failure, `named`.
  [[nodiscard]] std::optional<Error> failure() const;
  void throw_if_failed() const {
    if (failed()) [[unlikely]] {
      failure()->raise();
    }
  }

  /// Records a failure, unless one came first.
  void fail(const Error& error) noexcept;

  /// The slow path of every wait, to be run each inspection period. Shows the wait to
  /// `allfold status`, and records a failure if a rank that it needs is lost, a rank has made
  /// a different call, or the timeout has passed. Without a timeout, it warns once of a long wait.
  void inspect(const Wait& wait);
  /// The wait that `inspect` showed is over.
  void end_wait();

  /// Whether any rank's communicator has failed. It costs one load.
  [[nodiscard]] bool any_failed() const { return board_.header().failed_ranks.load() != 0; }
  /// For a replica: false as long as no rank is lost, and no two hosts have lost each other.
  [[nodiscard]] bool has_heard_of_loss() const {
    return any_failed() || board_.header().ended_ranks.load() != 0 || cuts_.count() > 0;
  }
  [[nodiscard]] Presence presence(int rank) const;
  [[nodiscard]] bool is_lost(int rank) const {
    return board_.has_failed(rank) || presence(rank) != Presence::present ||
           cuts_.separate(rank_, rank);
  }
  /// Ascending, and without this rank. Among many ranks on one host, it may lack one that has
  /// ended within half an inspection period.
  [[nodiscard]] std::vector<int> lost_ranks() const;
  /// The first cause of the loss of `ranks`, for a call that needs them.
  [[nodiscard]] Error loss_error(const std::vector<int>& ranks, const PostedCall& call) const;
  /// Fails a call that needs the lost `ranks`, and throws this rank's first failure.
  [[noreturn]] void fail_for(const std::vector<int>& ranks, const Call& call);
  /// Fails a send to a lost rank, which could otherwise succeed without ever waiting. On one host
  /// it looks for that rank's death at most once each inspection period.
  void check_receiver(int peer, const Call& send);

  /// Changes this rank's vote.
  void vote(const std::function<void(Vote&)>& change);

  [[nodiscard]] bool is_replica() const { return board_.is_replica(); }
  [[nodiscard]] Cuts& cuts() { return cuts_; }
  [[nodiscard]] const Cuts& cuts() const { return cuts_; }
  [[nodiscard]] const Board& board() const { return board_; }
  [[nodiscard]] const Survey& survey() const { return survey_; }

 private:
  /// `lost_ranks`, from what is on the board already.
  [[nodiscard]] std::vector<int> known_lost_ranks() const;
  [[nodiscard]] RankSlot& own() const { return board_.slot(rank_); }
  [[nodiscard]] std::optional<Error> diagnose(const Wait& wait, const PostedWait& posted,
                                              Seconds waited, Seconds limit) const;
  Seconds time_waited(Clock::time_point since);
  void register_rank(Device device);
  /// Shows the board to `allfold status`.
  void publish() const;
  void report(const Error& error) noexcept;

  int size_;
  int rank_;
  std::atomic<Seconds> timeout_;
  Seconds warning_delay_ = warning_delay();
  std::atomic<bool> has_warned_{false};
  std::vector<std::uint64_t> processes_;
  std::shared_ptr<bootstrap::SharedMemory> memory_;
  Board board_;
  Survey survey_{board_, *memory_, processes_};
  std::uint64_t id_ = 0;
  Counters counters_{board_, rank_};
  LinkMeter links_;
  std::unique_ptr<Tracer> tracer_;
  bool checks_finite_ = false;
  LivenessLock liveness_lock_;
  std::mutex wait_mutex_;
  /// For `time_waited`: the last inspection, the end of the last pause, and the pauses' length.
  Clock::time_point inspected_;
  Clock::time_point resumed_;
  Clock::duration paused_for_{};
  std::atomic<bool> failed_{false};
  /// By rank: when `check_receiver` next looks for its death.
  std::vector<std::atomic<std::int64_t>> next_look_ = decltype(next_look_)(size_);
  Cuts cuts_;
  std::mutex vote_mutex_;
};

}  // namespace allfold::health

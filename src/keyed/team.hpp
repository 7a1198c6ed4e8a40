// This node's ranks of one communicator, and the thread that makes their calls.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "allfold/communicator.hpp"
#include "keyed/office.hpp"
#include "keyed/runner.hpp"

namespace allfold::keyed {

/// What a team that spans nodes learns when it meets the others.
struct Assembly {
  /// A rank for each node, in the order of their lowest ranks.
  Communicator nodes;
  /// By node.
  std::vector<std::vector<int>> ranks;
  /// By seat: a rank alone on its device, to check buffers on while the team's own are busy.
  std::vector<std::shared_ptr<Communicator>> checkers;
};

class Team {
 public:
  /// Has all ranks. After a failure it sets them up afresh.
  Team(Office& office, Seats seats);
  /// Looks for the other nodes for as long as `patience`. Its first failure is its end.
  Team(Office& office, Seats seats, const UniqueId& communicator_key, Seconds patience);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  /// Waits for its batches and their callbacks.
  ~Team();

  [[nodiscard]] const Seats& seats() const { return seats_; }

  /// The collectives that it has yet to finish.
  [[nodiscard]] std::size_t load() const { return unfinished_; }
  /// Whether it spans nodes, and has a batch that it has not begun. The bell rings when it has.
  [[nodiscard]] bool is_behind() const { return unbegun_ > 0; }

  /// Whether it has retired and finished, so that destroying it does not wait. The bell rings then.
  [[nodiscard]] bool has_ended() const { return ended_; }

  /// If it spans nodes, each must give its team the same batches in the same order.
  void run(Batch batch);
  /// Lets it finish its batches, and free its communicators.
  void retire() { batches_.close(); }
  /// Fails its batches instead.
  void abort(const Fault& fault) noexcept;

  /// The office's bell rings when either of these has come to have a value.
  [[nodiscard]] std::optional<Assembly> take_assembly();
  [[nodiscard]] std::optional<Fault> failure() const;

 private:
  void serve();
  void assemble(const UniqueId& communicator_key, Seconds patience);
  /// Sets up, all at once, what `add_comms` adds to `comms_`.
  void set_up(const std::function<void()>& add_comms);
  [[nodiscard]] Options options_for(std::size_t seat) const;
  void execute(Batch& batch) noexcept;
  void refuse_unfit(Batch& batch);
  void finish(std::span<UsePtr> uses, const Fault* fault);
  /// Ends the communicators because of the current exception, and returns what to report.
  Fault give_up() noexcept;
  /// Ends the first `count` of `comms_`, or all.
  void release(std::size_t count);
  void release() noexcept;

  Office& office_;
  const Seats seats_;
  const bool spans_nodes_;
  Tray<Batch> batches_;
  /// Collectives that it has been given, and that may still need the communicators.
  std::atomic<std::size_t> unfinished_{0};
  std::atomic<std::size_t> unbegun_{0};
  std::atomic<bool> ended_{false};

  /// Only the team's thread changes `comms_`, so it reads them without the lock.
  mutable std::mutex mutex_;
  std::vector<Communicator> comms_;
  bool assembling_;
  std::optional<Assembly> assembly_;
  std::optional<Fault> failure_;

  std::optional<Runner> runner_;
  std::thread thread_;
};

}  // namespace allfold::keyed

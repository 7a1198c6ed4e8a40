// The order of a group's collectives on the CPU.
//
// They run one at a time, copies included, in the order in which the program made them. A future's
// callback runs at a time that differs between ranks, so its collectives do not count as made then.
// They take a place that was reserved when the callback was attached, which is where they would be
// if every future were complete at once, as on a GPU.
#pragma once

#include <atomic>
#include <condition_variable>
#include <ctime>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "bursts.hpp"
#include "work.hpp"

namespace allfold::pytorch {

class CollectiveQueue;
class CollectiveWork;

/// A collective, or the place of a reservation.
struct QueueEntry {
  c10::intrusive_ptr<CollectiveWork> work;
  Reservation* reservation;
  /// Orders it among all that the process has made.
  std::uint64_t ticket;
};

using QueuePosition = std::list<QueueEntry>::iterator;

class CollectiveWork final : public CpuWork {
 public:
  CollectiveWork(int rank, const TorchOperation& operation, Staging staging, Calls calls)
      : CpuWork(rank, operation, std::move(staging)),
        calls_(std::move(calls)),
        timeout_(operation.timeout),
        is_blocking_(!operation.async) {}

  [[nodiscard]] const std::weak_ptr<CollectiveQueue>& queue() const { return queue_; }
  /// If this thread is in a callback, the rest of that comes after this collective.
  void let_go_first();

 private:
  friend class CollectiveQueue;

  void notice() override;
  void block(Milliseconds limit) override;
  void poll() override;
  std::shared_ptr<Reservation> expect_callbacks() override;

  Calls calls_;
  Milliseconds timeout_;
  bool is_blocking_;
  bool is_from_callback_ = false;
  /// From a callback of another group's future: that group.
  std::weak_ptr<CollectiveQueue> leader_;
  /// From a callback with no place: what the other ranks' callbacks must agree on.
  std::optional<std::uint64_t> label_;
  bool is_awaited_ = false;
  /// As `Adapter::set_burst` takes them.
  std::uint64_t burst_ = 0;
  Clock::time_point ready_;
  std::weak_ptr<CollectiveQueue> queue_;
  /// Until it has run.
  std::optional<QueuePosition> position_;
  std::condition_variable ended_;
};

/// A place for the collectives of a callback. Nothing behind it runs until the callback returns.
class Reservation {
 public:
  /// Whether the thread that leaves may itself run the collectives behind.
  enum class AfterCallback : bool { return_at_once, serve };

  /// `homes` are the queues whose collectives the callback's future waits for. If it has none, the
  /// callback may come at any time, so nothing waits for it and its collectives are checked
  /// instead.
  explicit Reservation(std::vector<std::weak_ptr<CollectiveQueue>> homes);
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation();

  [[nodiscard]] static bool is_in_callback() { return current != nullptr; }

  /// The callback starts on this thread.
  void enter();
  /// It has returned.
  void leave(AfterCallback then);
  /// If this thread is in another callback, the rest of that comes after this one.
  void let_go_first();

 private:
  friend class CollectiveQueue;

  struct ReservedPlace {
    std::shared_ptr<CollectiveQueue> queue;
    QueuePosition position;
  };

  void close(AfterCallback then);
  [[nodiscard]] ReservedPlace* place_in(const CollectiveQueue& queue);
  /// How long the callback's thread has run since it was started; zero before the callback.
  [[nodiscard]] std::chrono::nanoseconds cpu_time() const;

  static inline thread_local Reservation* current = nullptr;
  /// How many this thread has made with no home since its latest collective.
  static inline thread_local std::uint64_t without_home = 0;

  OwningProcess owner_;
  const std::vector<std::weak_ptr<CollectiveQueue>> homes_;
  const std::uint64_t label_ = homes_.empty() ? ++without_home : 0;
  std::uint64_t ticket_ = 0;
  std::vector<ReservedPlace> places_;
  Reservation* outer_ = nullptr;
  std::optional<clockid_t> clock_;
};

class CollectiveQueue : public std::enable_shared_from_this<CollectiveQueue> {
 public:
  /// The keys of `store` are the group's own.
  CollectiveQueue(Communicator comm, c10::intrusive_ptr<c10d::Store> store, Milliseconds timeout);

  /// Runs a blocking collective on this thread, unless it would have to wait for its turn.
  bool try_run(Staging& staging, const Calls& calls, Milliseconds timeout);
  void push(const c10::intrusive_ptr<CollectiveWork>& work);
  /// Finishes what is pending, and then has the communicator to itself.
  void exclusively(c10::function_ref<void(Communicator&)> use);

  void set_timeout(Milliseconds timeout);
  /// Only for the calls that suit any thread.
  Communicator& communicator() { return comm_; }

 private:
  friend class CollectiveWork;
  friend class Reservation;
  using Lock = std::unique_lock<std::mutex>;

  /// What all queues share, since a reservation may have places in several.
  struct SharedQueueState {
    std::mutex mutex;
    std::uint64_t tickets = 0;
  };

  /// The collective that is under way.
  struct RunningCollective {
    Clock::time_point since;
    Milliseconds timeout;
    bool is_timed;
  };

  /// How long the first entry, a reservation, has held up the others.
  struct CallbackStall {
    const Reservation* reservation = nullptr;
    std::chrono::nanoseconds cpu_time{};
    Clock::time_point last_look;
    Seconds in_all{};
    Seconds asleep{};
  };

  // All of these need the lock.
  [[nodiscard]] QueuePosition position_for(std::uint64_t ticket);
  [[nodiscard]] QueuePosition position_by_ticket(std::uint64_t ticket);
  bool insert(const c10::intrusive_ptr<CollectiveWork>& work);
  void move_caller_behind(QueuePosition position);
  std::optional<std::uint64_t> label_to_check(const CollectiveWork& work);
  void follow(CollectiveQueue& leader);
  void wait(CollectiveWork& work, Milliseconds limit, Lock& lock);
  void mark_awaited(CollectiveWork& work);
  void start(Milliseconds timeout, bool is_timed);
  void use_timeout();
  bool run_next(Lock& lock);
  void watch_callback(Lock& lock);
  void drop_first_place();
  /// It unlocks.
  void request_thread(Lock& lock);

  void serve();
  void execute(Staging& staging, const Calls& calls, bool is_blocking);
  void fail(const std::exception_ptr& failure);
  void check_label(std::uint64_t label);
  bool agree_to_pass(std::uint64_t index) const;
  void check_that_nobody_passed(std::uint64_t index) const;

  Communicator comm_;
  const c10::intrusive_ptr<c10d::Store> store_;
  SharedQueueState& shared_ = per_process<SharedQueueState>();
  std::condition_variable changed_;
  std::list<QueueEntry> entries_;
  /// The collectives among those, and how many of them somebody waits for.
  std::size_t pending_ = 0;
  std::size_t awaited_ = 0;
  std::uint64_t started_ = 0;
  std::uint64_t latest_ticket_ = 0;
  BurstFinder bursts_;
  std::optional<RunningCollective> running_;
  bool has_thread_ = false;
  bool callbacks_make_calls_ = false;
  CallbackStall stall_;
  /// A callback that sleeps this long may be waiting for what it holds up. It shortens each time.
  static constexpr Seconds first_sleep{1};
  Seconds longest_sleep_ = first_sleep;
  /// The queues of other groups, on which callbacks of this one have made collectives.
  std::set<std::weak_ptr<CollectiveQueue>, std::owner_less<>> followers_;
  /// Those that this one follows, once all ranks are known to.
  std::set<std::weak_ptr<CollectiveQueue>, std::owner_less<>> leaders_;
  Milliseconds timeout_;
  Seconds timeout_in_use_{};
  /// The first failure that the communicator does not know by its cause.
  std::exception_ptr failure_;
};

}  // namespace allfold::pytorch

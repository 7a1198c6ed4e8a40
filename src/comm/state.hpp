// One rank of one communicator, from before its set-up until after its end.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "comm/arguments.hpp"
#include "comm/lineage.hpp"
#include "comm/progress.hpp"
#include "comm/retry_check.hpp"
#include "core/backend.hpp"
#include "core/settings.hpp"
#include "health/monitor.hpp"
#include "health/split.hpp"
#include "plan/hosts.hpp"
#include "util/process.hpp"

namespace allfold::comm {

struct GroupQueue;

class CommunicatorState : public std::enable_shared_from_this<CommunicatorState> {
 public:
  /// The right to make calls, which one thread at a time has.
  class CallLock {
   public:
    /// Throws UsageError if another thread has it, or if the communicator cannot be used.
    explicit CallLock(CommunicatorState& state) : state_(&state) {
      Lifecycle ready = Lifecycle::ready;
      if (!state.in_own_process() ||
          !state.lifecycle_.compare_exchange_strong(ready, Lifecycle::busy))
        state.refuse_use();
    }
    CallLock(CallLock&& other) noexcept : state_(std::exchange(other.state_, nullptr)) {}
    CallLock& operator=(CallLock&&) = delete;
    ~CallLock() {
      if (state_ != nullptr) state_->lifecycle_.store(Lifecycle::ready, std::memory_order_release);
    }

   private:
    CommunicatorState* state_;
  };

  explicit CommunicatorState(const Options& options);
  CommunicatorState(const CommunicatorState&) = delete;
  CommunicatorState& operator=(const CommunicatorState&) = delete;
  ~CommunicatorState();

  /// One of these sets the communicator up; `parent` is used meanwhile.
  void join(const bootstrap::Rendezvous& rendezvous, const bootstrap::Watch& watch = nullptr);
  void join_split_of(CommunicatorState& parent, int color, int key);
  void join_survivors_of(CommunicatorState& parent, std::span<const int> exclude,
                         const ShrinkOptions& safeguards);
  void join_as_old_rank_of(CommunicatorState& parent, int size, const std::optional<UniqueId>& id);
  /// Makes a set-up under way give up. Any thread.
  void cancel() { ++aborts_; }
  /// Ends a communicator whose set-up failed or never ran. Later calls throw `reason`, if there is
  /// one.
  void abandon(const std::exception_ptr& reason = nullptr) noexcept;

  /// Whether it is set up, or may yet be.
  [[nodiscard]] bool alive() const { return lifecycle_.load() != Lifecycle::ended; }
  /// Whether set-up has worked, and `rank` and `size` are known.
  [[nodiscard]] bool has_joined() const { return has_joined_.load(std::memory_order_acquire); }
  [[nodiscard]] int rank() const {
    if (!has_joined()) refuse_use();
    return rank_;
  }
  [[nodiscard]] int size() const {
    if (!has_joined()) refuse_use();
    return size_;
  }
  [[nodiscard]] int host_of(int rank) const;
  [[nodiscard]] int global_rank_of(int rank) const;
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] std::string name() const;
  void set_name(std::string_view name);
  [[nodiscard]] Statistics statistics() const;
  /// These six are for `Adapter`.
  void nest_under(CommunicatorState& main);
  void forget_calls() const;
  void set_burst(const BurstPlace& place) const;
  void mark_ready(std::uint64_t burst, Stream stream);
  void show_wait(int peer, Clock::time_point since) const;
  void count_wait(int peer, Clock::time_point since) const;
  /// As `Monitor::named`, for an error that does not fail the communicator.
  [[nodiscard]] Error named(const Error& error) const;
  [[nodiscard]] Choice last_choice() const;
  [[nodiscard]] std::optional<Error> error() const;
  [[nodiscard]] std::vector<int> lost_ranks() const;
  [[nodiscard]] std::vector<Survivor> survivors() const;
  /// Adds its own, unless it has ended. Any thread.
  void add_trace(Descendants::Trace& trace) const;
  [[nodiscard]] bool has_message(int peer) const;
  [[nodiscard]] std::optional<Error> end_of_messages(int peer) const;
  [[nodiscard]] Seconds timeout() const;
  void set_timeout(Seconds timeout);

  /// Runs a call, or queues it if this thread has a group open. It is in submit.hpp.
  inline void submit(Call& call, const Argument& send, const Argument& recv);
  /// For a call in a group that was refused before it began. If the communicator has failed, the
  /// call's output must not pass for a result.
  void discard_output_if_failed(Call& call);
  /// For local work that `method` does, on `stream` unless that is null.
  void check_buffer(const char* method, const Argument& buffer, const Stream* stream = nullptr);
  [[nodiscard]] Registration register_buffer(const Argument& buffer,
                                             const std::shared_ptr<const void>& owner);
  /// Memory on the rank's device for `check_equal`, which always asks for the same length.
  [[nodiscard]] std::byte* digest_memory(std::size_t bytes);
  void set_hold(const HoldWatcher& watcher) const;
  void synchronize();
  void suspend();
  void resume();
  [[nodiscard]] bool is_suspended() const { return is_suspended_.load(std::memory_order_relaxed); }
  [[nodiscard]] std::size_t gpu_memory_bytes() const;
  [[nodiscard]] std::uint64_t hash() const;
  void abort();
  void destroy();

  /// For the holder of the call lock.
  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] health::Monitor& monitor() const { return *monitor_; }
  [[nodiscard]] CallProgress& progress() { return progress_; }
  /// Fails the communicator because of what a call threw.
  void fail(const std::exception_ptr& thrown) const;

 private:
  enum class Lifecycle : std::uint8_t { pending, ready, busy, ended };

  [[nodiscard]] bool in_own_process() const { return process_ == process_token(); }
  [[noreturn]] void refuse_use() const;
  void check_rank(const char* method, int rank) const;
  void check_source(const char* method, int peer) const;
  /// The error for a peer that is lost, once all that it sent has been received.
  [[nodiscard]] std::optional<Error> loss_of_sender(int peer) const;
  /// Returns the length of the longer buffer.
  inline std::size_t check_memory(const Call& call, const Argument& send,
                                  const Argument& recv) const;
  [[noreturn]] static void refuse_memory(CallKind kind, const InvalidArgumentError& error);
  [[noreturn]] static void refuse_while_suspended(CallKind kind);
  inline void add_to(GroupQueue& queue, Call&& call);
  /// For a `catch` block.
  void end_call_that_throws(const Call& call);
  /// For a call on a communicator that has failed. It discards the output first.
  void throw_failure(Call& call, const Argument& send, const Argument& recv) const;
  /// For a call that the back end never gets, because the communicator has failed.
  void run_hooks_only(Call& call) const;
  void require_usable(const char* method, const Argument& buffer, const Stream* stream) const;
  void drain() const;
  void check_retry(Call& call);
  /// A collective call in which the ranks take `steps` as they do in set-up.
  void bootstrap_again(const Signature& signature,
                       const std::function<void(bootstrap::Bootstrap&)>& steps);
  [[nodiscard]] RetryCheck::ParentHistory history_for_shrink(const std::vector<int>& members);
  /// Keeps the monitor and the back end alive without the call lock. Throws if there are none.
  [[nodiscard]] std::unique_lock<std::mutex> keep_alive() const;

  /// Replaces any earlier result. `shrunk` is null except in a `shrink`.
  void set_up(const bootstrap::Rendezvous& rendezvous, const bootstrap::Watch& watch,
              const RetryCheck::ParentHistory* shrunk);
  /// `suffix` is added to the parent's name, if this one has none.
  void descend_from(CommunicatorState& parent, std::string_view suffix);
  void open();
  void release();
  void leave_trace() const noexcept;
  /// Throws once `abort` or `cancel` has been called more than `before` times.
  void throw_if_aborted(std::uint64_t before) const;

  const std::uint64_t process_ = process_token();
  Settings settings_ = read_settings();
  const Options options_;
  /// A `split`, `shrink` or `grow` keeps its parent's, whatever has become of the file.
  std::optional<Tuning> tuning_;
  bool has_parent_ = false;
  std::optional<Ancestor> parent_;
  std::atomic<Lifecycle> lifecycle_{Lifecycle::pending};
  std::atomic<bool> has_joined_{false};
  std::atomic<bool> is_suspended_{false};
  int size_ = 0;
  int rank_ = 0;
  /// Only if there are several.
  std::optional<plan::Hosts> hosts_;
  /// Its children's ids are derived from it.
  UniqueId id_;
  CallProgress progress_;
  const std::shared_ptr<Descendants> descendants_ = std::make_shared<Descendants>();
  /// Those of each communicator that this one descends from by `split`.
  std::vector<std::weak_ptr<Descendants>> ancestors_;
  std::vector<Survivor> survivors_;
  /// Null unless the ranks were at different steps, and the program wants that checked.
  std::shared_ptr<RetryCheck> retry_check_;
  /// The call that was to bring them back into step, or 0.
  std::uint64_t catch_up_call_ = 0;
  std::atomic<std::uint64_t> aborts_{0};

  /// Keeps the rest alive for threads that do not have the call lock.
  mutable std::mutex mutex_;
  std::string name_ = options_.name;
  std::shared_ptr<const Ancestor> offer_;
  std::shared_ptr<std::byte> digest_memory_;
  std::unique_ptr<health::Monitor> monitor_;
  std::unique_ptr<Backend> backend_;
  std::optional<Error> last_error_;
};

}  // namespace allfold::comm

// Advances one rank's calls, in a queue for each `Call::queue_key`, and finds out why they wait.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "bootstrap/connection.hpp"
#include "health/gossip_messages.hpp"
#include "multihost/losses.hpp"
#include "multihost/scheduled_call.hpp"

namespace allfold::multihost {

/// Any thread may call it.
class MultihostEngine {
 public:
  explicit MultihostEngine(MultihostContext context) : context_(std::move(context)) {}

  [[nodiscard]] health::Monitor& monitor() const { return context_.monitor; }
  [[nodiscard]] Reducer& reducer() const { return *context_.reducer; }
  [[nodiscard]] Choice last_choice() const { return last_choice_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool has_message(int peer);
  [[nodiscard]] bool may_yet_deliver(int peer);

  /// Its end, or its failure, finishes one part of `completion`.
  void submit(const Call& call, std::shared_ptr<Completion> completion);
  [[nodiscard]] bool busy() const { return pending_calls_.load() != 0; }
  /// Whether it has cut calls short, and takes no more.
  [[nodiscard]] bool has_given_up() const { return given_up_.load(); }
  /// Never waits or throws. True if anything has moved.
  bool advance();
  /// Keeps the network transport answering its peers while this rank is in no call.
  void progress_while_idle();
  /// What this rank has finished. No call finishes afterwards.
  health::FinishedCounts stop_counting();

  /// Fails the communicator. Afterwards no call is left, and no buffer of one is touched.
  void give_up(const Error& error);
  /// The same without a failure, if no call is left. What has been sent still arrives.
  void close();

 private:
  bool advance_calls();
  void inspect(Clock::time_point now);
  void inspect_connections(const ScheduledCall& scheduled, Clock::time_point now);
  void check_listener() const;
  void end_all(const std::exception_ptr& failure);

  std::mutex mutex_;
  MultihostContext context_;
  std::map<int, std::list<ScheduledCall>> queues_;
  std::atomic<std::size_t> pending_calls_{0};
  std::atomic<bool> given_up_{false};
  std::uint64_t collectives_ = 0;
  std::atomic<Choice> last_choice_{};
  std::int64_t next_inspection_ = 0;
  /// By peer: when a call first waited on a broken connection.
  std::map<int, Clock::time_point> broken_since_;
  bootstrap::ShortageWatch shortage_;
  LossTracker losses_{context_};
  bool counts_are_final_ = false;
  bool wait_is_posted_ = false;
};

}  // namespace allfold::multihost

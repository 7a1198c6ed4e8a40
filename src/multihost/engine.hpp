// Advances one rank's calls, in a queue for each `Call::queue_key`, and finds out why they wait.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "health/gossip_messages.hpp"
#include "multihost/losses.hpp"
#include "multihost/pending_call.hpp"

namespace allfold::multihost {

/// Any thread may call it.
class MultihostEngine {
 public:
  /// Collective.
  MultihostEngine(bootstrap::Bootstrap& bootstrap, const health::PeerTable& peers,
                  health::Monitor& monitor, const Options& options, const Settings& settings)
      : context_(bootstrap, peers, monitor, options, settings),
        losses_(monitor, context_.topology.hosts, settings.heartbeat, {context_.network.get()}) {}

  [[nodiscard]] health::Monitor& monitor() const { return context_.monitor; }
  [[nodiscard]] Choice last_choice() const { return last_choice_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool has_message(int peer);
  [[nodiscard]] bool may_yet_deliver(int peer);

  /// Its end, or its failure, finishes one part of `completion`.
  void submit(const Call& call, const std::shared_ptr<Completion>& completion);
  [[nodiscard]] bool busy() const { return pending_calls_.load() != 0; }
  /// Whether it has cut calls short, and takes no more.
  [[nodiscard]] bool has_given_up() const { return given_up_.load(); }
  /// Never waits or throws. True if anything has moved.
  bool advance();
  /// Between two tries to `advance`, when nothing has moved for `waited`.
  void pause(Clock::duration waited);
  /// Fails the communicator if its peers can no longer connect, even while it is in no call.
  void check_listener();
  /// What this rank has finished. No call finishes afterwards.
  health::FinishedCounts stop_counting();

  /// Fails the communicator. Afterwards no call is left, and no buffer of one is touched.
  void give_up(const Error& error);
  /// The same without a failure, if no call is left. What has been sent still arrives.
  void close();

 private:
  bool advance_calls();
  /// Whether `test` holds for a call that is at the front of its queue.
  template <class Test>
  [[nodiscard]] bool any_running(const Test& test) const;
  /// Polls the ranks of this host for a moment. False if the core is better given to another
  /// thread.
  bool spin();
  void inspect(Clock::time_point now);
  void end_all(const std::exception_ptr& failure);

  std::mutex mutex_;
  MultihostContext context_;
  std::pmr::map<int, std::pmr::list<PendingCall>> queues_{&context_.pool};
  std::atomic<std::size_t> pending_calls_{0};
  std::atomic<bool> given_up_{false};
  std::uint64_t collectives_ = 0;
  std::atomic<Choice> last_choice_{};
  std::int64_t next_inspection_ = 0;
  /// Tries to `advance` since the network was last polled.
  int tries_without_network_ = 0;
  std::size_t pending_receives_ = 0;
  /// Not to be asked about connections once `context_.network` is null.
  LossTracker losses_;
  bool counts_are_final_ = false;
  bool wait_is_posted_ = false;
};

}  // namespace allfold::multihost

// Worker threads. Each owns this node's ranks of one communicator, and makes their calls.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "allfold/communicator.hpp"
#include "keyed/batch_runner.hpp"
#include "keyed/context.hpp"

namespace allfold::keyed {

/// What a worker that spans nodes learns from its bootstrap.
struct NodeConnection {
  /// A rank for each node, in the order of their lowest ranks.
  Communicator nodes;
  /// By node.
  std::vector<std::vector<int>> ranks;
  /// For each local rank, a one-rank communicator on its device. Buffers are checked on that,
  /// because the worker's own communicators may be in a call.
  std::vector<std::shared_ptr<Communicator>> checkers;
};

class BatchWorker {
 public:
  /// Without a key, all ranks are on this node, and after a failure it sets up a new communicator.
  /// With one, it waits up to `timeout` for the other nodes, and does not recover from a failure.
  BatchWorker(ManagerContext& context, NodeLayout layout,
              const std::optional<UniqueId>& communicator_key = {}, Seconds timeout = {});
  BatchWorker(const BatchWorker&) = delete;
  BatchWorker& operator=(const BatchWorker&) = delete;
  /// Waits for its batches and their callbacks.
  ~BatchWorker();

  [[nodiscard]] const NodeLayout& layout() const { return layout_; }

  /// The collectives that it has yet to finish.
  [[nodiscard]] std::size_t load() const { return unfinished_; }
  /// Whether it spans nodes and has a batch that it has not begun. It wakes the dispatcher once it
  /// has begun them all.
  [[nodiscard]] bool is_behind() const { return unbegun_ > 0; }

  /// Whether it has retired and finished, so that destroying it does not wait. It wakes the
  /// dispatcher when that becomes true.
  [[nodiscard]] bool has_ended() const { return ended_; }

  /// If it spans nodes, each must give its worker the same batches in the same order.
  void run(UseBatch batch);
  /// Lets it finish its batches, and free its communicators.
  void retire() { batches_.close(); }
  /// Fails its batches instead.
  void abort(const Fault& fault) noexcept;

  /// The worker wakes the dispatcher when either of these gets a value.
  [[nodiscard]] std::optional<NodeConnection> take_connection();
  [[nodiscard]] std::optional<Fault> failure() const;

 private:
  void serve();
  void bootstrap(const UniqueId& communicator_key, Seconds timeout);
  /// Sets up, all at once, what `add_comms` adds to `comms_`.
  void set_up(const std::function<void()>& add_comms);
  [[nodiscard]] Options options_for(std::size_t index) const;
  void execute(UseBatch& batch) noexcept;
  void refuse_invalid(UseBatch& batch);
  void finish(std::span<UsePtr> uses, const Fault* fault);
  /// Ends the communicators because of the current exception, and returns what to report.
  Fault give_up() noexcept;
  void release() noexcept;

  ManagerContext& context_;
  const NodeLayout layout_;
  const bool spans_nodes_;
  BlockingQueue<UseBatch> batches_;
  /// Collectives that it has been given, and that may still need the communicators.
  std::atomic<std::size_t> unfinished_{0};
  std::atomic<std::size_t> unbegun_{0};
  std::atomic<bool> ended_{false};

  /// Only the worker's thread changes `comms_`, so it reads them without the lock.
  mutable std::mutex mutex_;
  std::vector<Communicator> comms_;
  bool bootstrapping_;
  std::optional<NodeConnection> connection_;
  std::optional<Fault> failure_;

  std::optional<BatchRunner> runner_;
  std::thread thread_;
};

/// The workers for collectives that have all their ranks on this node, in one layout.
///
/// Such collectives need no common order. So when they come faster than one thread can run them,
/// and there are cores to spare, more workers share them out.
class BatchWorkerPool {
 public:
  BatchWorkerPool(ManagerContext& context, NodeLayout layout);

  [[nodiscard]] const NodeLayout& layout() const { return workers_.front()->layout(); }

  void add(UsePtr use);
  /// Passes on what has been added.
  void flush();
  void abort(const Fault& fault) noexcept;

  [[nodiscard]] bool idle() const;
  /// Has its workers free their communicators. It takes no more collectives.
  void retire();
  /// Whether they have, so that destroying it does not wait.
  [[nodiscard]] bool has_ended() const;

 private:
  ManagerContext* context_;
  std::size_t most_workers_;
  std::vector<std::unique_ptr<BatchWorker>> workers_;
  UseBatch ready_;
};

}  // namespace allfold::keyed

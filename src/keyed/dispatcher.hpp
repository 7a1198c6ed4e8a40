// The manager's thread: it takes what has been submitted, and never waits for anything else.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "keyed/batch_worker.hpp"
#include "keyed/context.hpp"
#include "keyed/key_table.hpp"
#include "keyed/node_agent.hpp"
#include "util/process.hpp"

namespace allfold::keyed {

class Dispatcher final : KeyTable::KeyTableListener {
 public:
  /// `options` has its device and timeout filled in.
  explicit Dispatcher(const Options& options);
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;
  /// Fails all that is pending, and waits for every callback.
  ~Dispatcher();

  /// These suit any thread, and take no lock unless the dispatcher sleeps.
  void submit(SubmissionPtr submission);
  void abort();

  [[nodiscard]] Device default_device() const { return *context_.options.device; }
  /// Whether the calling thread is one of this manager's.
  [[nodiscard]] bool owns_this_thread() const { return owning_manager == &context_; }

  /// Whether this process is a forked child of the one that made it.
  [[nodiscard]] bool is_inherited() const { return process_ != process_token(); }

 private:
  void serve();
  /// Oldest first.
  std::vector<SubmissionPtr> take_submissions();
  void work(Clock::time_point now, bool sweep);
  void stop(Fault fault, Clock::time_point now) noexcept;
  void keep_failures_in_budget();
  BatchWorkerPool& pool_for(const KeyUse& use);
  NodeAgent& agent_for(const UniqueId& communicator_key);

  void on_ready(UsePtr use) override;
  void on_failed(const KeyUse& use, const KeyedSubmission* culprit) override;
  void on_layout_known(const UniqueId& communicator_key, NodeLayout layout) override;
  void on_stalled(KeyUse& use) override;

  const std::uint64_t process_ = process_token();
  ManagerContext context_;
  KeyTable table_{context_, *this};
  /// The one that was used last comes first.
  std::vector<BatchWorkerPool> pools_;
  std::vector<BatchWorkerPool> retired_pools_;
  std::vector<std::unique_ptr<NodeAgent>> agents_;
  std::optional<Fault> stopped_;

  /// Newest first.
  alignas(64) std::atomic<KeyedSubmission*> submissions_{nullptr};
  alignas(64) std::atomic<bool> aborted_{false};
  std::atomic<bool> ending_{false};
  std::thread thread_;
};

}  // namespace allfold::keyed

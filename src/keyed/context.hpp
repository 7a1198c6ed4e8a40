// What all parts of one manager share.
#pragma once

#include <chrono>
#include <memory>
#include <new>
#include <utility>

#include "allfold/options.hpp"
#include "keyed/budget.hpp"
#include "keyed/submission.hpp"
#include "keyed/threads.hpp"

namespace allfold::keyed {

/// How long after a key's deadline the coordinator has to answer.
inline constexpr std::chrono::seconds grace{5};

class ManagerContext {
 public:
  /// `chosen` has its device and timeout filled in.
  explicit ManagerContext(const Options& chosen)
      : options(chosen),
        timeout(std::chrono::duration_cast<Clock::duration>(
            std::min(*chosen.timeout, Seconds{100.0 * 365 * 86400}))),
        error_thread_(start_manager_thread(this, "allfold-errors", [this] { deliver(); })) {}
  ManagerContext(const ManagerContext&) = delete;
  ManagerContext& operator=(const ManagerContext&) = delete;
  ~ManagerContext() { close(); }

  /// Hands the participant's callback to the error thread, where a slow one holds up no other
  /// node. `submission` keeps all its other fields.
  void fail(KeyedSubmission& submission, const Fault& fault) noexcept {
    try {
      auto report = std::make_unique<KeyedSubmission>(submission.key);
      report->rank = submission.rank;
      report->refusal = std::make_unique<Fault>(fault);
      report->on_done = std::exchange(submission.on_done, nullptr);
      failed_.put(std::move(report));
    } catch (const std::bad_alloc&) {
      submission.finish(&fault);
    }
  }

  void fail(const KeyUse& use, const Fault& fault) {
    for (const SubmissionPtr& submission : use.submissions) fail(*submission, fault);
  }

  /// Waits for those callbacks. There must be no more.
  void close() {
    failed_.close();
    if (error_thread_.joinable()) error_thread_.join();
  }

  [[nodiscard]] double seconds() const { return options.timeout->count(); }

  const Options options;
  const Clock::duration timeout;
  /// Wakes the dispatcher. It is shared because a receive may end after the manager has gone.
  const std::shared_ptr<WakeEvent> wake_event = std::make_shared<WakeEvent>();
  /// Limits what the dispatcher keeps of failed uses and of ended communicator keys.
  Budget failures{4 << 20};

 private:
  void deliver() {
    for (std::vector<SubmissionPtr> failed; !(failed = failed_.take()).empty();) {
      for (const SubmissionPtr& report : failed) report->finish(report->refusal.get());
    }
  }

  BlockingQueue<SubmissionPtr> failed_;
  std::thread error_thread_;
};

}  // namespace allfold::keyed

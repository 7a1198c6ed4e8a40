// The host's side of a rank's mailbox: a thread that shows the kernels' waits to the monitor, and
// lets the kernels go once the communicator has failed. It never calls CUDA, which may be blocked.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "allfold/hold.hpp"
#include "gpu/device/protocol/mailbox.hpp"
#include "gpu/runtime/remote_hosts.hpp"
#include "health/team.hpp"
#include "util/clock.hpp"

namespace allfold::gpu {

/// The host's side of holding a stream behind a failed call (allfold/hold.hpp). Any thread may call
/// it.
class StreamHold {
 public:
  /// Marks a call that the program is making. That may be stuck in a launch behind the held kernel,
  /// so the hold ends, and `finish` throws the failure.
  class Calling {
   public:
    explicit Calling(StreamHold& hold);
    Calling(const Calling&) = delete;
    Calling& operator=(const Calling&) = delete;
    ~Calling();

    void finish();

   private:
    /// Null unless failed calls are held.
    StreamHold* hold_;
  };

  StreamHold(const health::Team& team, protocol::Mailbox& mailbox, Seconds grace)
      : team_(team), mailbox_(mailbox), grace_(grace) {}

  /// Null ends a hold, and prevents later ones.
  void set(HoldWatcher watcher);
  [[nodiscard]] bool is_on() const { return is_on_; }
  /// For the watchdog, each `inspection_period`.
  void watch();

 private:
  const health::Team& team_;
  protocol::Mailbox& mailbox_;
  Seconds grace_;
  std::atomic<bool> is_on_{false};
  std::atomic<bool> is_calling_{false};

  std::mutex mutex_;
  HoldWatcher watcher_;
  std::optional<Clock::time_point> held_since_;
};

class Watchdog {
 public:
  /// `mailboxes` has one for each rank. This rank's is set up here, before any kernel uses it.
  /// The thread calls `tick` before each inspection.
  Watchdog(const health::Team& team, protocol::Mailbox* mailboxes, std::uint32_t first_epoch,
           Seconds failure_grace, std::function<void()> tick);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// From now on it also inspects the waits for other hosts. `remote` must outlive it.
  void watch(RemoteHosts& remote) { remote_ = &remote; }
  /// Records what the kernels have reported, and releases them after a failure. Any thread.
  void collect_reports() noexcept;
  /// The latest call whose zero-copy offer a peer declined. Any thread.
  [[nodiscard]] std::uint64_t declined_call() const;
  [[nodiscard]] StreamHold& hold() { return hold_; }

 private:
  [[nodiscard]] protocol::Mailbox& own() const { return mailboxes_[team_.rank()]; }
  void write_limit();
  void run();
  void record_reports();
  void inspect();
  std::optional<health::Wait> longest_stall();
  std::optional<health::Wait> wait_at_gate();
  [[nodiscard]] bool lacks_only_data() const;
  [[nodiscard]] bool awaits(int rank) const;

  const health::Team& team_;
  protocol::Mailbox* mailboxes_;
  StreamHold hold_;
  std::function<void()> tick_;
  std::atomic<RemoteHosts*> remote_{nullptr};
  bool showing_ = false;
  /// The hop at which this rank was last seen at its gate, and since when.
  std::optional<std::uint64_t> parked_at_;
  Clock::time_point parked_since_;

  std::mutex mutex_;
  std::condition_variable wake_;
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace allfold::gpu

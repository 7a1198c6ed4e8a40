// The host's side of a rank's mailbox: a thread that shows the kernels' waits to the monitor, and
// lets the kernels go once the communicator has failed. It never calls CUDA, which may be blocked.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>

#include "gpu/device/protocol/mailbox.hpp"
#include "gpu/runtime/hold.hpp"
#include "health/team.hpp"

namespace allfold::gpu {

class Watchdog {
 public:
  /// `mailboxes` has one for each rank. This rank's is set up here, before any kernel uses it.
  Watchdog(const health::Team& team, protocol::Mailbox* mailboxes, std::uint32_t first_epoch,
           Seconds failure_grace);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Records what the kernels have reported, and releases them after a failure. Any thread.
  void collect_reports() noexcept;
  /// As in the mailbox. Any thread.
  [[nodiscard]] std::uint64_t declined_call() const;
  [[nodiscard]] StreamHold& hold() { return hold_; }

 private:
  [[nodiscard]] protocol::Mailbox& own() const { return mailboxes_[team_.rank()]; }
  void post_limit();
  void run();
  void record_reports();
  void inspect();
  std::optional<health::Wait> longest_stall();
  std::optional<health::Wait> wait_at_gate();
  [[nodiscard]] bool is_behind(int rank) const;
  [[nodiscard]] bool lacks_only_data() const;
  [[nodiscard]] bool awaits(int rank) const;

  const health::Team& team_;
  protocol::Mailbox* mailboxes_;
  StreamHold hold_;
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

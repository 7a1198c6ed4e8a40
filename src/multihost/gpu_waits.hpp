// Finds out why a GPU rank's calls wait, on its own host and for others.
#pragma once

#include <map>
#include <optional>
#include <span>

#include "multihost/losses.hpp"
#include "multihost/proxy.hpp"

namespace allfold::multihost {

/// Its caller holds a `Proxy::Pause`.
class GpuWaits {
 public:
  GpuWaits(health::Monitor& monitor, protocol::ProxyMailbox& mailbox, LossTracker losses)
      : monitor_(monitor), mailbox_(mailbox), losses_(std::move(losses)) {}

  /// Fails the communicator, or throws, if a wait cannot end.
  void inspect(std::span<const ProxyTransfer* const> transfers,
               const std::optional<health::Wait>& on_host);
  [[nodiscard]] health::FinishedCounts finished();

 private:
  struct StalledCall {
    Call call;
    Clock::time_point since;
    /// As in `BlockedCall`.
    std::map<int, bool> awaited;
  };

  /// By `Call::queue_key`.
  static std::map<int, StalledCall> stalled_in(std::span<const ProxyTransfer* const> transfers,
                                               Clock::time_point now);
  void count_finished();
  /// Shows the other ranks which collective this one is in, and compares it with theirs.
  void compare_running(std::uint64_t begun);
  void show(const std::map<int, StalledCall>& stalled, const std::optional<health::Wait>& on_host,
            std::uint64_t begun);

  health::Monitor& monitor_;
  protocol::ProxyMailbox& mailbox_;
  LossTracker losses_;
  /// The collectives that had begun at the last inspection.
  std::uint64_t begun_before_ = 0;
  bool is_showing_ = false;
};

}  // namespace allfold::multihost

// The host's side of holding a stream behind a failed call (allfold/hold.hpp).
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "allfold/hold.hpp"
#include "gpu/device/protocol/mailbox.hpp"
#include "health/team.hpp"
#include "util/clock.hpp"

namespace allfold::gpu {

/// Any thread may call it.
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

}  // namespace allfold::gpu

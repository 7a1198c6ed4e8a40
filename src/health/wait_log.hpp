// On one host, a rank notes only its longer waits, when it has nothing else to do. So a call that
// nobody is late for costs nothing, and a rank that has no entry for a collective did not wait in
// it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "allfold/statistics.hpp"
#include "util/shared_value.hpp"

namespace allfold::health {

struct WaitEntry {
  // NOLINTNEXTLINE(performance-enum-size): a narrower one would leave padding in shared memory
  enum class Kind : std::uint32_t {
    /// In the collective with this key.
    wait,
    /// In other communicators or for messages, since the collective before the one with this key.
    held_up,
    /// For a message that was late because of the rank whose number is the key.
    message,
  };

  Kind kind;
  /// Any number that all ranks share for one collective, and that differs from its neighbours'.
  std::uint32_t key;
  std::int64_t nanoseconds;
  /// When it was logged, on the steady clock.
  std::int64_t time;
};

/// In shared memory. One thread at a time adds entries, and the oldest give way.
struct WaitLog {
  static constexpr std::uint64_t capacity = 2048;

  void add(const WaitEntry& entry);
  [[nodiscard]] std::uint64_t untallied() const { return added.load() - tallied.load(); }

  std::atomic<std::uint64_t> added;
  /// How many of those are in the board's `Lateness`.
  std::atomic<std::uint64_t> tallied;
  /// For a rank whose waits are logged a moment late: all that ended before this time are here.
  /// Otherwise 0.
  std::atomic<std::int64_t> complete_until;
  std::array<SharedValue<WaitEntry>, capacity> entries;
};

struct LoggedDelays {
  /// In the order of their times.
  std::vector<Delay> delays;
  /// By rank, what `WaitLog::tallied` becomes once they are counted.
  std::vector<std::uint64_t> tallied;
};

/// Those that have not been tallied, and that every rank has had the time to log. It only reads.
LoggedDelays find_delays(std::span<const WaitLog> logs, std::int64_t now);

}  // namespace allfold::health

// How long a rank waits for data that is on its way from each other host. Times are in nanoseconds.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "core/transit.hpp"
#include "health/board.hpp"

namespace allfold::health {

/// Any thread may call it.
class LinkMeter {
 public:
  /// Before the first message.
  void set_hosts(std::vector<int> host_of);
  /// For each message that has come from another host.
  void add(int peer, std::uint64_t bytes, const Transit& transit);
  /// Nothing unless a message has come since it was last asked, and the rank has waited on a link.
  std::optional<WorstLink> find_worst();

 private:
  /// The time in which any of several messages was under way.
  struct CoveredTime {
    /// Returns what the message adds.
    std::int64_t add(const Transit& transit);

    std::int64_t until = 0;
  };

  struct InboundLink {
    /// The bytes a second of long messages that it awaited throughout, if there were enough.
    [[nodiscard]] std::optional<double> rate() const;

    std::uint64_t bytes = 0;
    std::int64_t waited = 0;
    CoveredTime any, timed;
    // The rest fades. This is how long a working link may have kept the rank waiting, in seconds.
    double allowed = 0;
    TrimmedSum recent{};
    double timed_bytes = 0;
    double timed_seconds = 0;
  };

  [[nodiscard]] bool is_slow(const InboundLink& link) const;

  std::vector<int> host_of_;
  std::mutex mutex_;
  std::vector<InboundLink> links_;
  bool has_news_ = false;
  std::int64_t faded_at_ = 0;
};

}  // namespace allfold::health

// Tells how long messages from a peer are under way, although the two clocks differ.
//
// The receiver's time less the sender's is a message's transit plus the clocks' offset. In the
// other direction the offset has the other sign, so it cancels in the sum. A message had not
// arrived by the last poll that found nothing, and that is the time which counts. So a receiver
// that is late or loses its core never makes the network look slow.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/transit.hpp"

namespace allfold::transport {

/// It travels with a message. Times are in nanoseconds.
struct SendTime {
  static constexpr std::int64_t unknown = std::numeric_limits<std::int64_t>::min();

  /// The transit of the message, which a receive has awaited since `posted`.
  [[nodiscard]] Transit until(std::int64_t posted, std::int64_t last_empty_poll) const {
    if (on_receivers_clock == unknown) return {};
    return {std::max(posted, on_receivers_clock), last_empty_poll, posted <= on_receivers_clock};
  }

  std::int64_t on_senders_clock;
  /// It is too early by no more than the transit of a quick message in the other direction.
  std::int64_t on_receivers_clock;
};

/// One end of the messages between two ranks.
class TransitTimer {
 public:
  [[nodiscard]] SendTime send(std::int64_t now) const {
    const bool is_known = measured_at_ != 0 && now - measured_at_ < 2 * lifetime;
    return {now, is_known ? difference(now, at_least_) : SendTime::unknown};
  }

  /// For the first bytes of any message.
  void receive(const SendTime& sent, std::int64_t last_empty_poll, std::int64_t now) {
    const std::int64_t at_most = difference(now, sent.on_senders_clock);
    if (measured_at_ != 0 && now - measured_at_ < lifetime && at_most > at_most_) return;
    at_most_ = at_most;
    at_least_ = difference(last_empty_poll, sent.on_senders_clock);
    measured_at_ = now;
  }

 private:
  /// Two clocks drift apart by up to 50 µs in this time.
  static constexpr std::int64_t lifetime = 500'000'000;

  /// It wraps, since a peer can supply any time.
  static std::int64_t difference(std::int64_t a, std::int64_t b) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) - static_cast<std::uint64_t>(b));
  }

  /// The bounds on the transit plus the offset, for the quickest recent message from the peer.
  std::int64_t at_least_ = 0;
  std::int64_t at_most_ = 0;
  std::int64_t measured_at_ = 0;
};

}  // namespace allfold::transport

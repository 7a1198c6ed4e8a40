// During set-up the ranks form a star. The first to arrive is its hub, whatever its rank, so no
// rank has to come before another and the id's maker need not take part.
#pragma once

#include <poll.h>

#include <functional>
#include <memory>
#include <span>

#include "allfold/unique_id.hpp"
#include "bootstrap/late_warning.hpp"
#include "bootstrap/link.hpp"
#include "util/clock.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {

/// Who a rank says that it is, and how long it waits.
class Seat {
 public:
  /// The seats of one set-up share a `warning`. Without one, it makes its own.
  Seat(const UniqueId& id, int size, int rank, Seconds timeout, std::function<void()> watch,
       std::shared_ptr<LateWarning> warning)
      : id(id),
        size(size),
        rank(rank),
        timeout(timeout),
        warning(warning ? std::move(warning)
                        : std::make_shared<LateWarning>("set-up", rank, timeout)),
        watch_(std::move(watch)) {}

  [[nodiscard]] bool overdue(Seconds grace = {}) const { return Clock::now() >= deadline_ + grace; }
  /// Waits a short while for one of the events. Throws what the watch or an interrupt throws.
  void wait(std::span<pollfd> events, std::chrono::milliseconds limit = inspection_period);
  /// Waits for room if need be.
  void send(const Link& link, int peer, const Message& message, int file = -1);
  [[nodiscard]] bool trusts(const Link& link) const;

  UniqueId id;
  int size;
  int rank;
  Seconds timeout;
  std::shared_ptr<LateWarning> warning;

 private:
  std::function<void()> watch_;
  Clock::time_point deadline_ = deadline_after(timeout);
  Clock::time_point next_watch_ = Clock::now() + inspection_period;
};

/// The one descriptor that a step may carry.
struct Parcel {
  int from = -1;
  /// On that rank.
  int fd = -1;
};

class Star {
 public:
  Star() = default;
  Star(const Star&) = delete;
  Star& operator=(const Star&) = delete;
  virtual ~Star() = default;

  /// One step of set-up: `all` gets every rank's record. Returns the parcel, except to its sender.
  virtual Descriptor exchange(std::span<const std::byte> mine, std::span<std::byte> all,
                              Parcel parcel) = 0;
  virtual void fail(const Error& error) = 0;
};

/// Waits for every other rank.
std::unique_ptr<Star> become_hub(Seat& seat, Listener listener);
/// Null if the hub went away before it admitted this rank.
std::unique_ptr<Star> join_hub(Seat& seat, Link link);

inline PeerLostError lost_in_set_up(int rank) {
  return PeerLostError(concat("rank ", rank, " died or gave up during set-up"), {rank});
}

inline TimeoutError late_for_set_up(std::vector<int> ranks, Seconds timeout) {
  const std::string message =
      concat(format_ranks(ranks), " did not arrive at set-up within ", timeout.count(), " s");
  return TimeoutError(message, std::move(ranks));
}

}  // namespace allfold::bootstrap

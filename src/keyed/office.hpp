// What all parts of one manager share.
#pragma once

#include <chrono>
#include <memory>
#include <new>
#include <utility>

#include "allfold/options.hpp"
#include "keyed/arrival.hpp"
#include "keyed/budget.hpp"
#include "keyed/threads.hpp"

namespace allfold::keyed {

using Seconds = std::chrono::duration<double>;

/// How long after a key's deadline the arbiter has to answer.
inline constexpr std::chrono::seconds grace{5};

class Office {
 public:
  /// `chosen` has its device and timeout filled in.
  explicit Office(const Options& chosen)
      : options(chosen),
        timeout(std::chrono::duration_cast<Clock::duration>(
            std::min(*chosen.timeout, Seconds{100.0 * 365 * 86400}))),
        courier_(hire(this, "allfold-errors", [this] { deliver(); })) {}
  Office(const Office&) = delete;
  Office& operator=(const Office&) = delete;
  ~Office() { close(); }

  /// Has the participant's callback run on a thread of its own, where a slow one holds up no other
  /// node. What remains of `arrival` is its description.
  void fail(Arrival& arrival, const Fault& fault) noexcept {
    try {
      auto notice = std::make_unique<Arrival>(arrival.key);
      notice->rank = arrival.rank;
      notice->refusal = std::make_unique<Fault>(fault);
      notice->on_done = std::exchange(arrival.on_done, nullptr);
      notices_.put(std::move(notice));
    } catch (const std::bad_alloc&) {
      arrival.finish(&fault);
    }
  }

  void fail(const Use& use, const Fault& fault) {
    for (const ArrivalPtr& arrival : use.arrivals) fail(*arrival, fault);
  }

  /// Waits for those callbacks. There must be no more.
  void close() {
    notices_.close();
    if (courier_.joinable()) courier_.join();
  }

  [[nodiscard]] double seconds() const { return options.timeout->count(); }

  const Options options;
  const Clock::duration timeout;
  /// The dispatcher's. A request's callback may ring it after the manager has gone.
  const std::shared_ptr<Doorbell> bell = std::make_shared<Doorbell>();
  /// The dispatcher's too, for all that it keeps of failed uses and of ended communicator keys.
  Budget failures{4 << 20};

 private:
  void deliver() {
    for (std::vector<ArrivalPtr> notices; !(notices = notices_.take()).empty();) {
      for (const ArrivalPtr& notice : notices) notice->finish(notice->refusal.get());
    }
  }

  Tray<ArrivalPtr> notices_;
  std::thread courier_;
};

}  // namespace allfold::keyed

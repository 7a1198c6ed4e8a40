// The manager's thread: it takes what has been submitted, and never waits for anything else.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "keyed/delegate.hpp"
#include "keyed/office.hpp"
#include "keyed/roster.hpp"
#include "keyed/table.hpp"

namespace allfold::keyed {

class Dispatcher final : Table::Listener {
 public:
  /// `options` has its device and timeout filled in.
  explicit Dispatcher(const Options& options);
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;
  /// Fails all that is pending, and waits for every callback.
  ~Dispatcher();

  /// These suit any thread, and take no lock unless the dispatcher sleeps.
  void submit(ArrivalPtr arrival);
  void abort();

  [[nodiscard]] Device default_device() const { return *office_.options.device; }
  /// Whether the calling thread is one of this manager's.
  [[nodiscard]] bool employs_caller() const { return employer == &office_; }

  /// How many forks lay behind the process that made it.
  unsigned generation = 0;

 private:
  void serve();
  /// Oldest first.
  std::vector<ArrivalPtr> take_arrivals();
  void work(Clock::time_point now, bool sweep);
  void stop(Fault fault, Clock::time_point now) noexcept;
  void keep_failures_in_budget();
  Roster& roster_for(const Use& use);
  Delegate& delegate_for(const UniqueId& communicator_key);

  void on_ready(UsePtr use) override;
  void on_failed(const Use& use, const Arrival* culprit) override;
  void on_seated(const UniqueId& communicator_key, Seats seats) override;
  void on_stalled(Use& use) override;

  Office office_;
  Table table_{office_, *this};
  /// The one that was used last comes first.
  std::vector<Roster> rosters_;
  std::vector<Roster> retired_rosters_;
  std::vector<std::unique_ptr<Delegate>> delegates_;
  std::optional<Fault> stopped_;

  /// Newest first.
  alignas(64) std::atomic<Arrival*> arrivals_{nullptr};
  alignas(64) std::atomic<bool> aborted_{false};
  std::atomic<bool> ending_{false};
  std::thread thread_;
};

}  // namespace allfold::keyed

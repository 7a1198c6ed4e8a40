// One rank's part in bootstrap's rounds: on one host (host_client.hpp), or over TCP
// (tcp_client.hpp).
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "bootstrap/handshake.hpp"
#include "bootstrap/late_warning.hpp"
#include "bootstrap/rendezvous.hpp"

namespace allfold::bootstrap {

/// It connects during its first wait. Its timeout counts from its construction.
class Client {
 public:
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  virtual ~Client() = default;

  /// Equal for ranks that count as one host.
  [[nodiscard]] std::uint64_t host() const { return hello_.host; }

  /// One round. It returns every rank's record, which lasts until the next round. Throws if any
  /// rank fails, dies or is too late.
  virtual std::vector<std::span<const std::byte>> exchange(std::span<const std::byte> mine) = 0;
  /// The last round, after which a rank's leaving is no loss.
  virtual void finish() { exchange({}); }
  /// For other waits during set-up: throws as a round does, once this rank has to give up.
  void check();
  /// Tells the other ranks why this one gives up.
  virtual void fail(const Error& error) noexcept = 0;
  /// Runs steps of set-up. If they throw, it calls `fail` and throws too.
  virtual void run(const std::function<void()>& steps);
  /// For a watch that begins a handshake at `time`, and whose answers wake nobody: it runs then,
  /// and often for a while afterwards.
  void watch_closely_from(Clock::time_point time);

 protected:
  /// How long a rank that gives up waits for the server's answer.
  static constexpr Seconds time_to_answer{0.5};
  /// The same for a rank that only warns, and so is in no hurry.
  static constexpr Seconds time_before_blaming_server{5};

  Client(const Hello& hello, Seconds timeout, Watch watch, LateWarning& warning)
      : hello_(hello), timeout_(timeout), watch_(std::move(watch)), warning_(warning) {}

  [[nodiscard]] const Hello& hello() const { return hello_; }
  [[nodiscard]] int size() const { return hello_.size; }
  [[nodiscard]] int rank() const { return hello_.rank; }
  [[nodiscard]] Seconds timeout() const { return timeout_; }
  [[nodiscard]] LateWarning& warning() const { return warning_; }
  [[nodiscard]] bool is_overdue(Seconds grace = {}) const {
    return Clock::now() >= deadline_ + grace;
  }
  /// The longest that it may sleep. Among many ranks, that grows as set-up goes on.
  [[nodiscard]] std::chrono::milliseconds period() const;

  void wait_until(const std::function<bool()>& done);

 private:
  /// Does what can be done without waiting.
  virtual void advance() = 0;
  /// Until `advance` may have more to do, and no longer than `period`.
  virtual void sleep() = 0;
  virtual void throw_if_failed() = 0;
  /// Warns or gives up if it is time to.
  virtual void check_time() = 0;

  void run_watch();

  Hello hello_;
  Seconds timeout_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point deadline_ = deadline_after(timeout_);
  Watch watch_;
  Clock::time_point next_watch_ = start_ + inspection_period;
  std::optional<Clock::time_point> close_watch_;
  LateWarning& warning_;
};

}  // namespace allfold::bootstrap

// A job may start before its network interface runs, so set-up waits for that.
#pragma once

#include <functional>
#include <string>

#include "bootstrap/address.hpp"
#include "core/settings.hpp"

namespace allfold::bootstrap {

class InterfaceWait {
 public:
  /// A name that matches no interface is taken for a mistake after this long.
  static constexpr Seconds time_to_appear{5};

  explicit InterfaceWait(Settings settings) : settings_(std::move(settings)) {}

  /// Whether the settings allow no running interface, but may soon. Loopback will do unless
  /// `needs_other_hosts`.
  bool is_pending(bool needs_other_hosts);
  /// The same, or the interface has started so lately that connections may not have got through.
  bool excuses_failure(bool needs_other_hosts);
  /// What to add to a timeout while it is pending, such as "; the interface eth0 is down".
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }

  /// Until it is no longer pending. `check` may throw, and a TimeoutError gets the obstacle added.
  void wait(bool needs_other_hosts, const std::function<void()>& check);
  /// The same, within the settings' timeout.
  void wait(bool needs_other_hosts);
  /// Until the interface with this address runs, since UCX passes over one that does not.
  void wait_for(const Address& address, const std::function<void()>& check);

 private:
  void poll(const std::function<bool()>& is_pending, const std::function<void()>& check);
  void set_obstacle(const std::string& state);

  Settings settings_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_look_;
  Clock::time_point excused_until_;
  std::string obstacle_;
};

}  // namespace allfold::bootstrap

// A wait that has no timeout never fails for lateness. It prints a warning instead.
#pragma once

#include <cmath>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "core/settings.hpp"
#include "util/clock.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {

inline bool is_unlimited(Seconds timeout) { return std::isinf(timeout.count()); }

/// `call` is a heading such as "set-up: ", and `details` is empty or starts with "; ".
inline void warn_of_wait(std::string_view call, int rank, Seconds delay, std::string_view awaited,
                         std::string_view details = {}) {
  log_once(LogLevel::warn,
           concat(call, "rank ", rank, " has waited ", delay.count(), " s for ", awaited, details,
                  "; it keeps waiting, since no timeout is set (ALLFOLD_TIMEOUT)"));
}

/// The one warning of a set-up or a shrink, counted from this object's construction.
class LateWarning {
 public:
  LateWarning(const char* call, int rank, Seconds timeout)
      : call_(call), rank_(rank), is_pending_(is_unlimited(timeout)) {}

  [[nodiscard]] bool is_due(Seconds grace = {}) const {
    return is_pending_ && Clock::now() - start_ >= delay_ + grace;
  }
  /// Prints it, unless it has been printed already.
  void print(std::string_view awaited, std::string_view details = {}) {
    if (is_pending_) warn_of_wait(concat(call_, ": "), rank_, delay_, awaited, details);
    is_pending_ = false;
  }
  /// The same, unless `late` is empty.
  void print(std::span<const int> late) {
    if (late.empty()) return;
    const std::string why = obstacle ? obstacle() : "";
    print(why.empty() ? format_ranks(late) : "the other ranks", why);
  }

  /// Gives details, if something keeps this rank from knowing who is late.
  std::function<std::string()> obstacle;

 private:
  const char* call_;
  int rank_;
  bool is_pending_;
  Seconds delay_ = is_pending_ ? warning_delay() : Seconds{};
  Clock::time_point start_ = Clock::now();
};

}  // namespace allfold::bootstrap

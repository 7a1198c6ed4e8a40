// A program that ends without destroying its communicators has left them; it has not died.
#pragma once

#include <functional>

#include "util/clock.hpp"

namespace allfold::multihost {

/// How long a leaving rank waits for its data to arrive, over a slow link or at a peer that is
/// stopped.
inline constexpr Seconds time_to_flush{10};

/// While it exists, the process's exit calls `leave`, after the handlers of the program itself.
class LeaveAtExit {
 public:
  explicit LeaveAtExit(std::function<void()> leave);
  LeaveAtExit(const LeaveAtExit&) = delete;
  LeaveAtExit& operator=(const LeaveAtExit&) = delete;
  ~LeaveAtExit();
};

}  // namespace allfold::multihost

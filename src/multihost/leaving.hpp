// A program that ends without destroying its communicators has left them; it has not died.
#pragma once

#include <functional>

namespace allfold::multihost {

/// While it exists, the process's exit calls `leave`, after the handlers of the program itself.
class LeaveAtExit {
 public:
  explicit LeaveAtExit(std::function<void()> leave);
  LeaveAtExit(const LeaveAtExit&) = delete;
  LeaveAtExit& operator=(const LeaveAtExit&) = delete;
  ~LeaveAtExit();
};

}  // namespace allfold::multihost

#include "multihost/leaving.hpp"

#include <cstdlib>
#include <map>

#include "util/process.hpp"

namespace allfold::multihost {
namespace {

auto& leavers() {
  return per_process<Guarded<std::map<const LeaveAtExit*, std::function<void()>>>>();
}

void leave_all() {
  const std::lock_guard lock(leavers().mutex);
  for (const auto& [owner, leave] : leavers().value) leave();
}

// Registered on loading, so that it runs after the handlers of the program itself.
[[maybe_unused]] const int leave_at_exit = std::atexit(leave_all);

}  // namespace

LeaveAtExit::LeaveAtExit(std::function<void()> leave) {
  const std::lock_guard lock(leavers().mutex);
  leavers().value.emplace(this, std::move(leave));
}

LeaveAtExit::~LeaveAtExit() {
  const std::lock_guard lock(leavers().mutex);
  leavers().value.erase(this);
}

}  // namespace allfold::multihost

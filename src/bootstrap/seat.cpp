#include <cerrno>

#include "bootstrap/star.hpp"
#include "util/process.hpp"

namespace allfold::bootstrap {

void Seat::wait(std::span<pollfd> events, std::chrono::milliseconds limit) {
  const int ready = poll(events.data(), events.size(), static_cast<int>(limit.count()));
  if (ready < 0 && errno != EINTR) throw_system_error("wait for the other ranks");
  if (Clock::now() < next_watch_) return;
  next_watch_ = Clock::now() + inspection_period;
  check_interrupt();
  if (watch_) watch_();
}

void Seat::send(const Link& link, int peer, const Message& message, int file) {
  while (!link.send(message, file)) {
    if (overdue()) throw late_for_set_up({peer}, timeout);
    pollfd event{link.fd(), POLLOUT, 0};
    wait({&event, 1});
  }
}

bool Seat::trusts(const Link& link) const {
  return !admits_own_user_only(id) || link.peer_is_own_user();
}

}  // namespace allfold::bootstrap

#include "util/standard_descriptors.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <mutex>
#include <utility>

#include "util/posix.hpp"
#include "util/process.hpp"

namespace allfold {

struct StandardDescriptorGuard::Placeholders {
  void take_closed() {
    for (int fd = 0; fd < std::ssize(taken); ++fd) {
      if (fcntl(fd, F_GETFD) >= 0) continue;
      const int placeholder = open("/", O_PATH | O_CLOEXEC);
      if (placeholder < 0) throw_system_error("reserve a closed standard descriptor");
      // Another thread may have filled the gap meanwhile.
      if (placeholder < std::ssize(taken)) {
        taken[placeholder] = true;
      } else {
        close(placeholder);
      }
    }
  }

  /// Spares one that the program has replaced with a file of its own.
  void give_back() {
    for (int fd = 0; fd < std::ssize(taken); ++fd) {
      if (!std::exchange(taken[fd], false)) continue;
      const int flags = fcntl(fd, F_GETFL);
      if (flags >= 0 && (flags & O_PATH) != 0) close(fd);
    }
  }

  std::mutex mutex;
  std::array<bool, 3> taken{};
  int guards = 0;
  std::atomic<bool> kept{false};
};

StandardDescriptorGuard::StandardDescriptorGuard() : placeholders_(per_process<Placeholders>()) {
  const std::lock_guard lock(placeholders_.mutex);
  placeholders_.take_closed();
  ++placeholders_.guards;
}

StandardDescriptorGuard::~StandardDescriptorGuard() {
  const int reason = errno;
  const std::lock_guard lock(placeholders_.mutex);
  if (--placeholders_.guards == 0 && !placeholders_.kept.load()) placeholders_.give_back();
  errno = reason;
}

void keep_standard_descriptors_taken() {
  per_process<StandardDescriptorGuard::Placeholders>().kept.store(true);
  std::array<pollfd, 3> standard{{{0, 0, 0}, {1, 0, 0}, {2, 0, 0}}};
  const auto is_open = [](const pollfd& each) { return (each.revents & POLLNVAL) == 0; };
  if (poll(standard.data(), standard.size(), 0) >= 0 && std::ranges::all_of(standard, is_open))
    return;
  const StandardDescriptorGuard guard;
}

}  // namespace allfold

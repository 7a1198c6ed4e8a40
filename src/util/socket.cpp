#include "util/socket.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

#include "util/process.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold {
namespace {

struct OpenSockets {
  std::mutex mutex;
  std::vector<int> fds;
};

/// Never destroyed, since threads may close sockets during exit.
OpenSockets& open_sockets() {
  static auto* all = new OpenSockets;
  return *all;
}

[[maybe_unused]] const int socket_fork_handler =
    pthread_atfork([] { open_sockets().mutex.lock(); }, [] { open_sockets().mutex.unlock(); },
                   [] {
                     for (const int fd : open_sockets().fds) close(fd);
                     open_sockets().fds.clear();
                     open_sockets().mutex.unlock();
                   });

}  // namespace

Socket::Socket(const std::function<int()>& open) : owner_(process_token()) {
  const StandardDescriptorGuard guard;
  const std::lock_guard lock(open_sockets().mutex);
  std::vector<int>& fds = open_sockets().fds;
  fds.emplace_back();
  fd_ = fds.back() = open();
  if (fd_ < 0) fds.pop_back();
}

Socket::~Socket() {
  if (fd_ < 0 || owner_ != process_token()) return;
  const std::lock_guard lock(open_sockets().mutex);
  std::erase(open_sockets().fds, fd_);
  close(fd_);
}

}  // namespace allfold

#include "health/liveness.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>

#include "util/posix.hpp"
#include "util/process.hpp"

namespace allfold::health {
namespace {

struct flock byte_of(int rank) {
  struct flock range {};
  range.l_type = F_WRLCK;
  range.l_whence = SEEK_SET;
  range.l_start = rank;
  range.l_len = 1;
  return range;
}

using LeftFlags = Guarded<std::set<std::atomic<std::uint32_t>*>>;

/// A program that ends without destroying its communicators has left them; it has not died.
void leave_all() {
  auto& all = per_process<LeftFlags>();
  const std::lock_guard lock(all.mutex);
  for (auto* left : all.value) left->store(1);
}

// Registered on loading, so that it runs after the handlers of the program itself.
[[maybe_unused]] const int exit_handler = std::atexit(leave_all);

}  // namespace

void LivenessLock::take(int fd, int rank, std::atomic<std::uint32_t>& left) {
  struct flock range = byte_of(rank);
  if (fcntl(fd, F_SETLK, &range) != 0) throw_system_error("lock shared memory");
  auto& all = per_process<LeftFlags>();
  const std::lock_guard lock(all.mutex);
  all.value.insert(&left);
  left_ = &left;
}

LivenessLock::~LivenessLock() {
  if (left_ == nullptr) return;
  left_->store(1);
  auto& all = per_process<LeftFlags>();
  const std::lock_guard lock(all.mutex);
  all.value.erase(left_);
}

std::optional<int> find_lock_holder(int fd, int rank) {
  struct flock range = byte_of(rank);
  // Without an answer the rank counts as alive: the timeout still bounds the wait.
  if (fcntl(fd, F_GETLK, &range) != 0) return 0;
  if (range.l_type == F_UNLCK) return std::nullopt;
  return std::max(range.l_pid, 0);
}

}  // namespace allfold::health

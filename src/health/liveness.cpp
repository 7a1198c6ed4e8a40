#include "health/liveness.hpp"

#include <cstdlib>
#include <mutex>
#include <set>

#include "util/process.hpp"

namespace allfold::health {
namespace {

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

void LivenessLock::take(const bootstrap::SharedMemory& board, int rank,
                        std::atomic<std::uint32_t>& left) {
  board.lock(rank);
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

}  // namespace allfold::health

// Finds a group's bursts: the collectives that the program starts without waiting in between.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <cstdint>
#include <utility>

namespace allfold::pytorch {

/// Whether a program that takes a future now may wait for it at once. DDP takes each bucket's, but
/// waits for them when the backward pass ends.
inline bool may_await_future() { return torch::autograd::get_current_graph_task_id() < 0; }

class BurstFinder {
 public:
  /// What `Adapter::set_burst` takes for the collective that starts now. One thread at a time.
  std::uint64_t add(bool is_blocking) {
    const int task = torch::autograd::get_current_graph_task_id();
    const bool is_in_new_task = std::exchange(graph_task_, task) != task;
    if (is_over_.exchange(is_blocking) || is_in_new_task) ++burst_;
    return is_blocking ? 0 : burst_;
  }
  /// The program may have waited for a collective. Any thread.
  void end() { is_over_.store(true, std::memory_order_relaxed); }

 private:
  std::uint64_t burst_ = 0;
  /// The backward pass that made the latest burst.
  int graph_task_ = -1;
  std::atomic<bool> is_over_{true};
};

}  // namespace allfold::pytorch

// Finds a group's bursts: the collectives that the program starts without waiting in between.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <cstdint>
#include <utility>

namespace allfold::pytorch {

inline bool is_in_backward_pass() { return torch::autograd::get_current_graph_task_id() >= 0; }

class BurstFinder {
 public:
  /// What `Adapter::set_burst` takes for the collective that starts now. One thread at a time.
  std::uint64_t add(bool stands_alone) {
    const int task = torch::autograd::get_current_graph_task_id();
    const bool is_in_new_task = std::exchange(graph_task_, task) != task;
    if (is_over_.exchange(stands_alone) || is_in_new_task) ++burst_;
    return stands_alone ? 0 : burst_;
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

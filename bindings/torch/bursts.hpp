// Finds a group's bursts: the collectives that the program starts without waiting in between.
#pragma once

#include <ATen/core/Tensor.h>
#include <Python.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <cstdint>
#include <unordered_set>
#include <utility>

namespace allfold::pytorch {

inline bool is_in_backward_pass() { return torch::autograd::get_current_graph_task_id() >= 0; }

/// Whether whoever takes a future now may wait for it at once, which the back end would not see.
/// DDP's own code, which is not Python, waits only when the backward pass ends.
inline bool may_await_future() { return !is_in_backward_pass() || PyGILState_Check() != 0; }

class BurstFinder {
 public:
  /// What `Adapter::set_burst` takes for the collective that starts now. One thread at a time.
  std::uint64_t add(bool stands_alone, at::TensorList outputs) {
    const int task = torch::autograd::get_current_graph_task_id();
    const int last_task = std::exchange(graph_task_, task);
    const void* const bucket = outputs.empty() ? nullptr : outputs[0].unsafeGetTensorImpl();
    // Reentrant checkpoints run as tasks of their own, but no bucket comes twice in one pass.
    const bool is_new_pass =
        task != last_task && (task < 0 || last_task < 0 || buckets_.contains(bucket));
    if (is_over_.exchange(stands_alone) || is_new_pass) {
      ++burst_;
      if (!buckets_.empty()) buckets_.clear();
    }
    if (stands_alone) return 0;
    if (task >= 0) buckets_.insert(bucket);
    return burst_;
  }
  /// The program may have waited for a collective. Any thread.
  void end() { is_over_.store(true, std::memory_order_relaxed); }

 private:
  std::uint64_t burst_ = 0;
  /// Autograd's task at the latest collective, or -1.
  int graph_task_ = -1;
  std::unordered_set<const void*> buckets_;
  std::atomic<bool> is_over_{true};
};

}  // namespace allfold::pytorch

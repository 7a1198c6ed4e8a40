// What each thread has issued since its `startCoalescing`.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "gpu.hpp"

namespace allfold::pytorch {

struct CoalescedBatch {
  std::vector<WorkPtr> started;
  /// Only messages on a GPU need to wait for the end of their batch.
  std::vector<GpuMessage> waiting;
};

class OpenBatches {
 public:
  void open() {
    close();
    const std::lock_guard lock(mutex_);
    batches_[thread_number()];
    ++count_;
  }

  /// This thread's, or null. No other thread touches it.
  CoalescedBatch* own() {
    if (count_ == 0) return nullptr;
    const std::lock_guard lock(mutex_);
    const auto found = batches_.find(thread_number());
    return found == batches_.end() ? nullptr : &found->second;
  }

  /// Empty if this thread has none open.
  CoalescedBatch close() {
    const std::lock_guard lock(mutex_);
    const auto node = batches_.extract(thread_number());
    if (!node) return {};
    --count_;
    return std::move(node.mapped());
  }

 private:
  /// Unlike a thread's id, it is never used again.
  static std::uint64_t thread_number() {
    static std::atomic<std::uint64_t> threads{0};
    thread_local const std::uint64_t number = ++threads;
    return number;
  }

  std::mutex mutex_;
  std::map<std::uint64_t, CoalescedBatch> batches_;
  std::atomic<std::size_t> count_{0};
};

}  // namespace allfold::pytorch

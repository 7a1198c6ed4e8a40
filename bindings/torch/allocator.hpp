// Tensors that other ranks can read in place (zero-copy), for the buffers of DDP and FSDP2.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "background.hpp"
#include "operation.hpp"

namespace allfold::pytorch {

/// FSDP2 asks for the same sizes in every step, and fresh pages would cost more than the copy that
/// they save. So freed host memory is kept for a while.
class TensorAllocator : public std::enable_shared_from_this<TensorAllocator> {
 public:
  /// Gives bytes on a GPU. Python sets it, since only PyTorch's caching allocator can tell when a
  /// stream is done with them, and that has no interface without CUDA's headers.
  static inline std::function<at::Tensor(std::int64_t bytes, c10::DeviceIndex)> on_gpu;

  TensorAllocator() = default;
  TensorAllocator(const TensorAllocator&) = delete;
  TensorAllocator& operator=(const TensorAllocator&) = delete;
  ~TensorAllocator();

  at::Tensor allocate(std::int64_t count, const at::TensorOptions& options);
  /// Frees what has lain unused.
  void trim();

 private:
  struct UnusedBlock {
    void* data;
    std::size_t bytes;
    Clock::time_point freed_at;
  };

  void* take(std::size_t bytes);
  void give_back(void* data, std::size_t bytes);
  /// With the lock.
  void free_oldest();

  OwningProcess owner_;
  std::mutex mutex_;
  /// Oldest first.
  std::list<UnusedBlock> unused_;
  std::atomic<std::size_t> unused_bytes_{0};
  std::size_t used_bytes_ = 0;
  std::size_t most_used_bytes_ = 0;
};

}  // namespace allfold::pytorch

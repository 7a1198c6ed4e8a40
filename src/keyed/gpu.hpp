// What the manager needs of CUDA beyond Allfold's API. CMake links gpu.cpp or no_gpu.cpp.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "allfold/types.hpp"
#include "keyed/batch_copy.hpp"

namespace allfold::keyed {

struct RecycleEvent {
  void operator()(void* event) const noexcept;

  int gpu = 0;
};

using Event = std::unique_ptr<void, RecycleEvent>;

/// A point in a stream's work.
struct StreamMark {
  Event event;
  unsigned long long stream_id = 0;
  /// Of two marks on a stream, the higher also follows all that the lower was made to follow.
  unsigned long long serial = 0;
};

/// Marks the present end of a caller's stream, and leaves the thread's device as it was.
StreamMark mark_end_of(Stream stream, Device device);

/// A stream of the manager's own, for one thread of the manager. On the participants' streams, two
/// nodes could put the kernels of two communicators in opposite orders, and wait for ever.
class GpuQueue {
 public:
  explicit GpuQueue(Device device);
  GpuQueue(const GpuQueue&) = delete;
  GpuQueue& operator=(const GpuQueue&) = delete;
  ~GpuQueue();  // NOLINT(performance-trivially-destructible): it is, only without CUDA

  [[nodiscard]] Stream stream() const { return stream_; }

  /// Makes the stream wait for those marks, and reorders them.
  void follow(std::span<const StreamMark*> marks);
  /// In no order among themselves.
  void copy(std::span<const CopyRange> copies);
  /// Until the stream is empty.
  void wait();

 private:
  int gpu_;
  void* stream_ = nullptr;
  void* drained_ = nullptr;
};

}  // namespace allfold::keyed

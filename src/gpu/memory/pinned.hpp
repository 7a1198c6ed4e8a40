#pragma once

#include <cstddef>

#include "bootstrap/shared_memory.hpp"
#include "gpu/runtime/gpu.hpp"
#include "util/posix.hpp"

namespace allfold::gpu {

/// A mapping of shared host memory that every GPU's kernels can reach.
class PinnedMemory {
 public:
  PinnedMemory(const GpuDevice& gpu, const bootstrap::SharedMemory& memory);
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;
  /// Leaves the memory to `release_when_idle`.
  ~PinnedMemory();

  [[nodiscard]] std::byte* data() const { return mapping_.data(); }

 private:
  const GpuDevice& gpu_;
  Mapping mapping_;
};

}  // namespace allfold::gpu

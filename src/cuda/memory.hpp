#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace allfold::cuda {

/// Checks one rank's buffers. To ask the driver takes a lock that all threads want at once, so a
/// buffer within one of the last few allocations seen passes without.
class BufferCheck {
 public:
  explicit BufferCheck(int device) : device_(device) {}

  /// Throws InvalidArgumentError, naming `argument`, unless the GPU's kernels can use the memory.
  void require_reachable(const char* argument, const void* data, std::size_t bytes);

 private:
  struct Allocation {
    std::uintptr_t start, end;
  };

  int device_;
  std::array<Allocation, 4> recent_{};
  std::size_t seen_ = 0;
};

}  // namespace allfold::cuda

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

namespace allfold::cuda {

/// Memory from `cudaMalloc`.
struct Allocated {
  /// No other allocation of this process ever has the same.
  std::uint64_t identity;
  std::uintptr_t start;
  std::size_t bytes;
};

/// The allocation around `data`, if it is of the kind that another process can map.
std::optional<Allocated> find_lendable(const void* data);
/// Whether the current GPU's kernels can use this address.
bool is_within_reach(std::uintptr_t address);

/// While one exists, some memory is not freed and is likely to be used again.
using Promise = std::shared_ptr<void>;

/// For a registration. Empty unless the memory can be lent.
Promise make_promise(const void* data);
/// That of a registration or of the allocator, if there is one.
Promise promise_of(const Allocated& allocation);
/// Costs no call to the driver.
bool any_allocation_is_promised();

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

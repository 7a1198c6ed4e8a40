#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/call.hpp"
#include "gpu/runtime/gpu.hpp"

namespace allfold::gpu {

/// Memory from `cudaMalloc` or `malloc_exportable`.
struct IpcAllocation {
  /// No other allocation of this process ever has the same.
  std::uint64_t identity;
  std::uintptr_t start;
  std::size_t bytes;
  bool is_exportable = false;
};

/// The allocation around `data`, if it is of the kind that another process can map.
std::optional<IpcAllocation> find_ipc_capable(const void* data);
/// Whether the current GPU's kernels can use this address.
bool is_within_reach(std::uintptr_t address);

/// Checks one rank's buffers. To ask the driver takes a lock that all threads want at once, so a
/// buffer within one of the last few allocations seen passes without.
class BufferCheck {
 public:
  explicit BufferCheck(const GpuDevice& gpu);

  /// Throws InvalidArgumentError, naming `argument`, unless the GPU's kernels can use the memory
  /// when they run on `stream`.
  void require_reachable(const char* argument, const void* data, std::size_t bytes,
                         cudaStream_t stream = nullptr);

 private:
  struct Allocation {
    std::uintptr_t start, end;
  };

  const GpuDevice& gpu_;
  bool reaches_pageable_memory_;
  std::array<Allocation, 4> recent_{};
  std::size_t seen_ = 0;
};

/// While it exists, an allocation may be exported. CUDA leaves it undefined what happens when
/// memory is freed while another process has it open, so only memory that has an owner is
/// registered.
struct BufferRegistration {
  /// Keeps the allocation from being freed. An export holds it until every peer has closed the
  /// memory.
  std::shared_ptr<const void> owner;
  /// If not, the program may use the memory after the registration is gone.
  bool lasts_until_freed;
};

/// The oldest of the allocation with this identity, if it has any.
std::shared_ptr<const BufferRegistration> registration_of(std::uint64_t identity);
/// Costs no call to the driver.
bool any_allocation_is_registered();

/// The result registers the allocation around `data`, and keeps `owner` until no peer has it
/// mapped. Null if there is nothing to keep.
std::shared_ptr<void> register_memory(const void* data, std::shared_ptr<const void> owner);
/// Sets all bits of what a failed call would have written, on its stream, if CUDA still can.
void fill_output(const Call& call, int rank, int ranks, const GpuDevice& gpu) noexcept;

}  // namespace allfold::gpu

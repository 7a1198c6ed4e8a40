// GPU memory from the driver's virtual memory management, which can be exported as a descriptor.
// The functions that take a GPU need it to be current.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "gpu/memory/memory.hpp"
#include "gpu/runtime/gpu.hpp"
#include "util/posix.hpp"

namespace allfold::gpu {

bool supports_exportable(const GpuDevice& gpu);
/// As `cudaMalloc`. Every GPU with peer access to `gpu` can use the memory.
cudaError_t malloc_exportable(const GpuDevice& gpu, void** data, std::size_t bytes);
/// As `cudaFree`. False if `data` is not from `malloc_exportable`.
bool free_exportable(void* data);

/// The allocation from `malloc_exportable` around `data`.
std::optional<Allocated> find_exportable(const void* data);
/// Empty if the driver refuses.
Descriptor export_allocation(const Allocated& allocation);

/// Maps what another process has exported. Gives 0 if the driver refuses.
std::uintptr_t map_exported(const GpuDevice& gpu, const Descriptor& file, std::size_t bytes);
void unmap_exported(std::uintptr_t address, std::size_t bytes);

}  // namespace allfold::gpu

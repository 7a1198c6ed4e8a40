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

inline constexpr auto as_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// A multiple of every GPU's unit of mapping.
inline constexpr std::size_t mapping_unit = std::size_t{2} << 20U;

inline CUmemAllocationProp memory_on(const GpuDevice& gpu) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu.ordinal();
  return properties;
}

/// Empty if the driver refuses.
inline Descriptor export_handle(CUmemGenericAllocationHandle handle) {
  int fd = -1;
  if (driver().export_memory(&fd, handle, as_descriptor, 0) != CUDA_SUCCESS) return {};
  return Descriptor(fd);
}

inline bool import_handle(const Descriptor& file, CUmemGenericAllocationHandle& handle) {
  auto* number = reinterpret_cast<void*>(static_cast<std::intptr_t>(file.get()));
  return driver().import_memory(&handle, number, as_descriptor) == CUDA_SUCCESS;
}

/// The driver may refuse threads that do this to one range at the same time.
inline CUresult grant_access(int ordinal, CUdeviceptr address, std::size_t bytes) {
  CUmemAccessDesc access{{}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = ordinal;
  return driver().set_access(address, bytes, &access, 1);
}

bool supports_exportable(const GpuDevice& gpu);
/// As `cudaMalloc`. Every GPU with peer access to `gpu` can use the memory.
cudaError_t malloc_exportable(const GpuDevice& gpu, void** data, std::size_t bytes);
/// As `cudaFree`. False if `data` is not from `malloc_exportable`.
bool free_exportable(void* data);

/// The allocation from `malloc_exportable` around `data`.
std::optional<IpcAllocation> find_exportable(const void* data);
/// Empty if the driver refuses.
Descriptor export_allocation(const IpcAllocation& allocation);

/// Maps what another process has exported. Gives 0 if the driver refuses.
std::uintptr_t map_exported(const GpuDevice& gpu, const Descriptor& file, std::size_t bytes);
void unmap_exported(std::uintptr_t address, std::size_t bytes);

}  // namespace allfold::gpu

// Small steps of the driver's virtual memory management. None throws for a refusal.
#pragma once

#include <cstdint>

#include "gpu/runtime/gpu.hpp"
#include "util/posix.hpp"

namespace allfold::gpu {

inline constexpr auto as_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// A multiple of every GPU's unit of mapping.
inline constexpr std::size_t mapping_unit = std::size_t{2} << 20U;

inline CUmemLocation location_of(const GpuDevice& gpu) {
  CUmemLocation result{};
  result.type = CU_MEM_LOCATION_TYPE_DEVICE;
  result.id = gpu.index();
  return result;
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

inline CUresult grant_access(const GpuDevice& gpu, CUdeviceptr address, std::size_t bytes) {
  const CUmemAccessDesc access{location_of(gpu), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return driver().set_access(address, bytes, &access, 1);
}

}  // namespace allfold::gpu

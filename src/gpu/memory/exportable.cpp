#include "gpu/memory/exportable.hpp"

#include <map>
#include <mutex>

#include "util/math.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

// CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED and CU_MEM_HANDLE_TYPE_FABRIC, which headers
// before CUDA 12.3 lack.
constexpr auto fabric_supported = static_cast<CUdevice_attribute>(128);
constexpr unsigned as_fabric_handle = 8;

struct ExportableAllocations {
  struct VmmAllocation {
    IpcAllocation allocation;
    CUmemGenericAllocationHandle handle;
  };

  std::mutex mutex;
  std::map<std::uintptr_t, VmmAllocation> by_start;
  /// Far above the identities that the driver gives to other allocations.
  std::uint64_t next_identity = std::uint64_t{1} << 63U;
};

CUresult create_exportable(const GpuDevice& gpu, std::size_t bytes,
                           CUmemGenericAllocationHandle& handle) {
  CUmemAllocationProp properties = memory_on(gpu);
  properties.allocFlags.gpuDirectRDMACapable = static_cast<unsigned char>(
      gpu.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
  // A GPU may support fabric handles while the system does not let this process make any.
  if (gpu.attribute(fabric_supported) != 0) {
    properties.requestedHandleTypes =
        static_cast<CUmemAllocationHandleType>(as_descriptor | as_fabric_handle);
    if (driver().create_memory(&handle, bytes, &properties, 0) == CUDA_SUCCESS) return CUDA_SUCCESS;
  }
  properties.requestedHandleTypes = as_descriptor;
  return driver().create_memory(&handle, bytes, &properties, 0);
}

/// Maps `handle` at new addresses, for `gpu`.
CUresult map_anywhere(const GpuDevice& gpu, CUmemGenericAllocationHandle handle, std::size_t bytes,
                      CUdeviceptr& address) {
  CUresult result = driver().reserve_addresses(&address, bytes, mapping_unit, 0, 0);
  if (result != CUDA_SUCCESS) return result;
  result = driver().map(address, bytes, 0, handle, 0);
  if (result == CUDA_SUCCESS) {
    result = grant_access(gpu.ordinal(), address, bytes);
    if (result == CUDA_SUCCESS) return result;
    driver().unmap(address, bytes);
  }
  driver().free_addresses(address, bytes);
  return result;
}

}  // namespace

bool supports_exportable(const GpuDevice& gpu) {
  const auto has = [&](CUdevice_attribute name) { return gpu.attribute(name) != 0; };
  return has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
         has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
}

cudaError_t malloc_exportable(const GpuDevice& gpu, void** data, std::size_t bytes) {
  bytes = round_up(bytes, mapping_unit);
  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr address = 0;
  CUresult result = create_exportable(gpu, bytes, handle);
  if (result == CUDA_SUCCESS) {
    result = map_anywhere(gpu, handle, bytes, address);
    if (result != CUDA_SUCCESS) driver().release_memory(handle);
  }
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return cudaErrorMemoryAllocation;
  check(result, "allocate GPU memory that can be exported");
  int gpus = 0;
  cudaGetDeviceCount(&gpus);
  for (int peer = 0; peer < gpus; ++peer) {
    int can_reach = 0;
    if (peer != gpu.ordinal()) cudaDeviceCanAccessPeer(&can_reach, peer, gpu.ordinal());
    if (can_reach != 0) grant_access(peer, address, bytes);
  }
  auto& all = per_process<ExportableAllocations>();
  const std::lock_guard lock(all.mutex);
  all.by_start[address] = {{all.next_identity++, address, bytes, /*is_exportable=*/true}, handle};
  *data = reinterpret_cast<void*>(address);
  return cudaSuccess;
}

bool free_exportable(void* data) {
  auto& all = per_process<ExportableAllocations>();
  std::unique_lock lock(all.mutex);
  const auto entry = all.by_start.extract(reinterpret_cast<std::uintptr_t>(data));
  lock.unlock();
  if (entry.empty()) return false;
  // Unmapping need not wait for the kernels that use the memory. `cudaFree` does, and unlike
  // `cudaDeviceSynchronize` it leaves a capture that is under way intact.
  void* byte = nullptr;
  cudaMalloc(&byte, 1) == cudaSuccess ? cudaFree(byte) : cudaDeviceSynchronize();
  unmap_exported(entry.key(), entry.mapped().allocation.bytes);
  driver().release_memory(entry.mapped().handle);
  return true;
}

std::optional<IpcAllocation> find_exportable(const void* data) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  auto& all = per_process<ExportableAllocations>();
  const std::lock_guard lock(all.mutex);
  const auto after = all.by_start.upper_bound(address);
  if (after == all.by_start.begin()) return std::nullopt;
  const IpcAllocation& found = std::prev(after)->second.allocation;
  return address - found.start < found.bytes ? std::optional{found} : std::nullopt;
}

Descriptor export_allocation(const IpcAllocation& allocation) {
  auto& all = per_process<ExportableAllocations>();
  const std::lock_guard lock(all.mutex);
  const auto entry = all.by_start.find(allocation.start);
  return entry == all.by_start.end() ? Descriptor{} : export_handle(entry->second.handle);
}

std::uintptr_t map_exported(const GpuDevice& gpu, const Descriptor& file, std::size_t bytes) {
  CUmemGenericAllocationHandle handle = 0;
  if (!file || !import_handle(file, handle)) return 0;
  CUdeviceptr address = 0;
  const CUresult result = map_anywhere(gpu, handle, bytes, address);
  // The mapping keeps the memory.
  driver().release_memory(handle);
  return result == CUDA_SUCCESS ? address : 0;
}

void unmap_exported(std::uintptr_t address, std::size_t bytes) {
  driver().unmap(address, bytes);
  driver().free_addresses(address, bytes);
}

}  // namespace allfold::gpu

// The driver's virtual memory management, and multicast objects.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>

#include "fake_cuda/mappings.hpp"

using namespace allfold::fake;

namespace {

constexpr std::size_t granularity = std::size_t{2} << 20U;

struct Handle {
  std::shared_ptr<Memory> memory;
  Counted counted{"handle"};
};

struct Reservation {
  std::size_t bytes = 0;
  Counted counted{"reservation of addresses"};
};

struct VirtualMemory {
  std::map<CUmemGenericAllocationHandle, Handle> handles;
  CUmemGenericAllocationHandle latest_handle = 0;
  std::map<CUdeviceptr, Reservation> reservations;
};

VirtualMemory& virtual_memory() {
  static auto* const instance = new VirtualMemory;
  return *instance;
}

CUmemGenericAllocationHandle add_handle(std::shared_ptr<Memory> memory) {
  VirtualMemory& all = virtual_memory();
  all.handles[++all.latest_handle].memory = std::move(memory);
  return all.latest_handle;
}

const std::shared_ptr<Memory>& memory_of(const ApiCall& call, CUmemGenericAllocationHandle handle) {
  call.require(virtual_memory().handles.contains(handle), "the handle is invalid or released");
  return virtual_memory().handles.at(handle).memory;
}

std::vector<Mapped*> mappings_within(CUdeviceptr start, std::size_t bytes) {
  std::vector<Mapped*> found = all_mappings();
  std::erase_if(found, [&](const Mapped* mapping) {
    return reinterpret_cast<CUdeviceptr>(mapping->start) - start >= bytes;
  });
  return found;
}

/// The driver would block until that is so.
void require_all_members(const ApiCall& call, const FileHeader& object) {
  call.require(std::popcount(object.added_gpus.load()) == object.members,
               "deadlock: some GPUs have not been added to the multicast object");
}

}  // namespace

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                             CUdeviceptr /*wish*/, unsigned long long /*flags*/) {
  const ApiCall call(__func__);
  call.require(bytes % granularity == 0, "the size is no multiple of the granularity");
  if (call.is_refused()) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  virtual_memory().reservations[*address].bytes = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  const ApiCall call(__func__);
  const auto reservation = virtual_memory().reservations.extract(address);
  call.require(reservation && reservation.mapped().bytes == bytes, "that range was not reserved");
  call.require(mappings_within(address, bytes).empty(), "memory is still mapped there");
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  const ApiCall call(__func__);
  call.require(state().machine.has_virtual_memory, "the GPU does not support it");
  call.require(bytes % granularity == 0, "the size is no multiple of the granularity");
  const int gpu = gpu_at(properties->location.id);
  call.require_context(gpu, "memory");
  if (call.is_refused()) return CUDA_ERROR_OUT_OF_MEMORY;
  const auto memory = Memory::create(gpu, bytes);
  memory->header().is_exportable = properties->requestedHandleTypes != 0;
  *handle = add_handle(memory);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const ApiCall call(__func__);
  memory_of(call, handle);
  virtual_memory().handles.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* exported, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  const ApiCall call(__func__);
  const Memory& memory = *memory_of(call, handle);
  call.require(memory.header().is_exportable, "the memory was not created for export");
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  *static_cast<int*>(exported) = fcntl(memory.name().descriptor, F_DUPFD_CLOEXEC, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* exported,
                                        CUmemAllocationHandleType /*type*/) {
  const ApiCall call(__func__);
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  const auto descriptor = static_cast<int>(reinterpret_cast<std::intptr_t>(exported));
  const std::shared_ptr<Memory> memory = Memory::open({getpid(), descriptor});
  call.require(memory != nullptr, "the descriptor is not open");
  if (!may_import_from(memory->header().gpu)) return CUDA_ERROR_INVALID_DEVICE;
  *handle = add_handle(memory);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  const ApiCall call(__func__);
  const std::shared_ptr<Memory> memory = memory_of(call, handle);
  const FileHeader& header = memory->header();
  const auto& reservations = virtual_memory().reservations;
  const auto after = reservations.upper_bound(address);
  call.require(after != reservations.begin() &&
                   address + bytes <= std::prev(after)->first + std::prev(after)->second.bytes,
               "the addresses are not reserved");
  call.require(mappings_within(address, bytes).empty(), "memory is mapped there already");
  call.require(offset == 0 && bytes == header.bytes, "only whole allocations can be mapped");
  if (header.gpu == host) require_all_members(call, header);
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  std::map<int, std::shared_ptr<Memory>> members;
  for (int gpu = 0; gpu < most_gpus; ++gpu) {
    if ((header.added_gpus >> gpu & 1U) == 0) continue;
    call.require((header.bound_gpus >> gpu & 1U) != 0, "the fake needs every GPU bound first");
    members[gpu] = Memory::open(header.bound[gpu]);
    if (!members[gpu]) return CUDA_ERROR_INVALID_HANDLE;
  }
  add_mapping(MappingKind::virtual_memory, memory->map(reinterpret_cast<void*>(address)), bytes,
              memory)
      .members = std::move(members);
  return CUDA_SUCCESS;
}

// It does not wait for kernels, so one that still uses the memory is caught at its next access.
CUresult cuMemUnmap(CUdeviceptr address, std::size_t bytes) {
  const ApiCall call(__func__);
  Mapped& mapping =
      require_mapping(call, reinterpret_cast<void*>(address), MappingKind::virtual_memory);
  call.require(mapping.bytes == bytes, "only a whole mapping can be unmapped");
  remove_mapping(mapping);
  return CUDA_SUCCESS;
}

// A real driver has refused threads that granted access to one range at once. The library takes a
// refusal for a lack of peer access, which could go unnoticed, so here it is a misuse.
CUresult cuMemSetAccess(CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access,
                        std::size_t count) {
  ApiCall call(__func__);
  for (Mapped* mapping : mappings_within(address, bytes)) {
    call.require(!std::exchange(mapping->is_being_opened, true),
                 "another thread is granting access to the same memory");
  }
  call.linger();
  const std::vector<Mapped*> mappings = mappings_within(address, bytes);
  for (Mapped* mapping : mappings) mapping->is_being_opened = false;
  for (const Mapped* mapping : mappings) bytes -= mapping->bytes;
  call.require(bytes == 0, "the range is not fully mapped");
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  for (const CUmemAccessDesc& each : std::span{access, count}) {
    const int gpu = gpu_at(each.location.id);
    for (Mapped* mapping : mappings) {
      if (gpu == host || !can_access(gpu, mapping->owner())) return CUDA_ERROR_INVALID_DEVICE;
      mapping->access.set(gpu);
    }
  }
  return CUDA_SUCCESS;
}

#if CUDA_VERSION >= 12020

CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle,
                           const CUmulticastObjectProp* properties) {
  const ApiCall call(__func__);
  call.require(state().machine.has_multicast, "the GPUs do not support it");
  if (call.is_refused()) return CUDA_ERROR_OUT_OF_MEMORY;
  const auto object = Memory::create(host, properties->size);
  object->header().is_exportable = properties->handleTypes != 0;
  object->header().members = static_cast<int>(properties->numDevices);
  *handle = add_handle(object);
  return CUDA_SUCCESS;
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice device) {
  const ApiCall call(__func__);
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  const unsigned bit = 1U << gpu_at(device);
  call.require((memory_of(call, handle)->header().added_gpus.fetch_or(bit) & bit) == 0,
               "the GPU has been added already");
  return CUDA_SUCCESS;
}

CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle handle, std::size_t offset,
                             CUdeviceptr address, std::size_t bytes, unsigned long long /*flags*/) {
  const ApiCall call(__func__);
  Memory& object = *memory_of(call, handle);
  const Mapped& mapping =
      require_mapping(call, reinterpret_cast<void*>(address), MappingKind::virtual_memory);
  require_all_members(call, object.header());
  call.require_context(mapping.owner(), "memory");
  call.require(!object.header().is_exportable || mapping.memory->header().is_exportable,
               "an object that can be exported takes only memory that can be");
  call.require(offset == 0 && bytes == mapping.bytes, "the fake binds only whole allocations");
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  object.bound[mapping.owner()] = mapping.memory;
  object.header().bound[mapping.owner()] = mapping.memory->name();
  object.header().bound_gpus |= 1U << mapping.owner();
  return CUDA_SUCCESS;
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle handle, CUdevice device,
                           std::size_t /*offset*/, std::size_t /*bytes*/) {
  const ApiCall call(__func__);
  Memory& object = *memory_of(call, handle);
  call.require(object.bound.erase(gpu_at(device)) == 1, "this process has not bound that GPU");
  object.header().bound_gpus &= ~(1U << gpu_at(device));
  return CUDA_SUCCESS;
}

#endif

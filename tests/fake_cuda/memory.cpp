// Allocations, pinned memory, legacy IPC, and copies.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "fake_cuda/mappings.hpp"

using namespace allfold::fake;
using allfold::concat;

namespace {

/// Releasing host memory waits for every GPU, since all of them may use it.
cudaError_t release_host_memory(ApiCall& call, void* address, MappingKind kind) {
  static_cast<void>(call.gpu());
  call.require_no_capture();
  call.synchronize(host);
  remove_mapping(require_mapping(call, address, kind));
  return cudaSuccess;
}

/// A process that has been killed loses its program at once, but its id only when it is reaped.
bool has_ended(pid_t process) {
  return access(concat("/proc/", process, "/exe").c_str(), F_OK) != 0;
}

template <class Word>
void enqueue_fill(ApiCall& call, void* address, Word word, std::size_t count, cudaStream_t stream) {
  enqueue(call, stream, "a fill", [=, gpu = call.gpu()] {
    AddressSpace(gpu, "a fill").check(address, count * sizeof word);
    std::fill_n(static_cast<Word*>(address), count, word);
    return true;
  });
}

}  // namespace

cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  const ApiCall call(__func__);
  call.require_no_capture();
  if (call.is_refused()) return cudaErrorMemoryAllocation;
  *address = nullptr;
  if (bytes == 0) return cudaSuccess;
  const auto memory = Memory::create(call.gpu(), bytes);
  *address = memory->map(nullptr);
  add_mapping(MappingKind::allocated, *address, bytes, memory).access.set(call.gpu());
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  ApiCall call(__func__);
  call.require_no_capture();
  if (address == nullptr) return cudaSuccess;
  const int owner = require_mapping(call, address, MappingKind::allocated).owner();
  call.require_context(owner, "memory");
  call.synchronize(owner);
  Mapped& mapping = require_mapping(call, address, MappingKind::allocated);
  mapping.memory->header().is_freed = true;
  for (const pid_t importer : mapping.memory->header().importers) {
    call.require(importer == 0 || has_ended(importer),
                 concat("freed while imported: another process has these ", mapping.bytes,
                        " bytes of GPU ", owner, " open"));
  }
  remove_mapping(mapping);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* available, std::size_t* total) {
  *total = std::size_t{80} << 30U;
  *available = *total - mapped_bytes();
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned flags) {
  const ApiCall call(__func__);
  static_cast<void>(call.gpu());
  call.require_no_capture();
  if (call.is_refused()) return cudaErrorMemoryAllocation;
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Mapped& mapping = add_mapping(MappingKind::pinned, *address, bytes);
  // Only the library's pool asks for these, and it may keep them.
  if (flags == cudaHostAllocMapped) mapping.counted.emplace("mapped pinned allocation");
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** address, std::size_t bytes) {
  return cudaHostAlloc(address, bytes, 0);
}

cudaError_t cudaFreeHost(void* address) {
  ApiCall call(__func__);
  return release_host_memory(call, address, MappingKind::pinned);
}

cudaError_t cudaHostRegister(void* address, std::size_t bytes, unsigned flags) {
  const ApiCall call(__func__);
  static_cast<void>(call.gpu());
  call.require_no_capture();
  call.require((flags & cudaHostRegisterPortable) != 0, "the fake has only portable registrations");
  call.require(!is_known_to_cuda(address), "the memory is registered already");
  if (call.is_refused()) return cudaErrorMemoryAllocation;
  add_mapping(MappingKind::registered, address, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  ApiCall call(__func__);
  return release_host_memory(call, address, MappingKind::registered);
}

cudaError_t cudaHostGetDevicePointer(void** on_gpu, void* address, unsigned /*flags*/) {
  const ApiCall call(__func__);
  AddressSpace(call.gpu(), __func__).check(address, 1);
  if (call.is_refused()) return cudaErrorUnknown;
  *on_gpu = address;
  return cudaSuccess;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values,
                                CUdeviceptr address) {
  const ApiCall call(__func__);
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  const std::shared_ptr<const Mapped> mapping = find_mapping(reinterpret_cast<void*>(address));
  for (unsigned i = 0; mapping && i < count; ++i) {
    const auto give = [&]<class Value>(Value value) { *static_cast<Value*>(values[i]) = value; };
    switch (names[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        give(mapping->memory ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: give(ordinal_of(mapping->owner())); break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED: give(false); break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: give(mapping->start); break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: give(mapping->bytes); break;
      case CU_POINTER_ATTRIBUTE_BUFFER_ID: give(mapping->identity); break;
      case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: give(CUmemoryPool{}); break;
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        give(mapping->kind == MappingKind::allocated);
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        give(mapping->is_open_to(call.gpu()) ? address : 0);
        break;
      default: call.require(false, "the fake lacks this attribute");
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  const ApiCall call(__func__);
  const Mapped& mapping =
      require_mapping(call, reinterpret_cast<void*>(address), MappingKind::allocated);
  call.require_context(mapping.owner(), "memory");
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  const FileName contents = mapping.memory->name();
  std::memcpy(handle, &contents, sizeof contents);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned /*flags*/) {
  const ApiCall call(__func__);
  FileName contents{};
  std::memcpy(&contents, &handle, sizeof contents);
  call.require(contents.process != getpid(), "a process cannot open its own handle");
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  const std::shared_ptr<Memory> memory = Memory::open(contents);
  if (!memory) return CUDA_ERROR_INVALID_HANDLE;
  FileHeader& header = memory->header();
  if (!may_import_from(header.gpu) || !can_access(call.gpu(), header.gpu))
    return CUDA_ERROR_INVALID_DEVICE;
  for (std::atomic<pid_t>& importer : header.importers) {
    if (pid_t nobody = 0; importer.compare_exchange_strong(nobody, getpid())) break;
  }
  call.require(!header.is_freed, "the memory has been freed");
  Mapped& mapping = add_mapping(MappingKind::imported, memory->map(nullptr), header.bytes, memory);
  mapping.access.set(call.gpu());
  *address = reinterpret_cast<CUdeviceptr>(mapping.start);
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  ApiCall call(__func__);
  call.synchronize(call.gpu());
  Mapped& mapping = require_mapping(call, reinterpret_cast<void*>(address), MappingKind::imported);
  call.require(mapping.access[call.gpu()], "wrong context: another one opened the handle");
  for (std::atomic<pid_t>& importer : mapping.memory->header().importers) {
    if (pid_t own = getpid(); importer.compare_exchange_strong(own, 0)) break;
  }
  remove_mapping(mapping);
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorUnknown;
  // CUDA reads pageable memory before the call returns, and blocks the thread to write it.
  const bool writes_pageable = !is_known_to_cuda(to);
  std::shared_ptr<std::vector<char>> staged;
  if (!is_known_to_cuda(from)) {
    const auto* first = static_cast<const char*>(from);
    staged = std::make_shared<std::vector<char>>(first, first + bytes);
  }
  const auto work = enqueue(call, stream, "a copy", [=, gpu = call.gpu()] {
    AddressSpace space(gpu, "a copy");
    if (!writes_pageable) space.check(to, bytes);
    if (!staged) space.check(from, bytes);
    std::memmove(to, staged ? staged->data() : from, bytes);
    return true;
  });
  if (writes_pageable) await(call, work);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, std::size_t bytes, cudaStream_t stream) {
  ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorUnknown;
  enqueue_fill(call, address, static_cast<char>(value), bytes, stream);
  return cudaSuccess;
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned word, std::size_t count, CUstream stream) {
  ApiCall call(__func__);
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  enqueue_fill(call, reinterpret_cast<void*>(address), word, count, stream);
  return CUDA_SUCCESS;
}

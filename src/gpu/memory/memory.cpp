// The caller's memory: what kind it is, and copies and fills on the caller's behalf.
#include "gpu/memory/memory.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "allfold/error.hpp"
#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/norm_task.hpp"
#include "gpu/launch/prepare.hpp"
#include "gpu/launch/sequence.hpp"
#include "gpu/memory/exportable.hpp"
#include "gpu/runtime/backend.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

/// All zeroes for memory that CUDA does not know.
struct PointerFacts {
  unsigned type = 0;
  int device = 0;
  unsigned managed = 0;
  CUdeviceptr start = 0;
  std::size_t bytes = 0;
  unsigned long long identity = 0;
  unsigned ipc_capable = 0;

  [[nodiscard]] bool on_gpu_only() const { return type == CU_MEMORYTYPE_DEVICE && managed == 0; }
};

PointerFacts look_up(const Driver& api, const void* address) {
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                   CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                   CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                   CU_POINTER_ATTRIBUTE_BUFFER_ID,
                   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
  PointerFacts facts;
  std::array<void*, names.size()> values{&facts.type,       &facts.device, &facts.managed,
                                         &facts.start,      &facts.bytes,  &facts.identity,
                                         &facts.ipc_capable};
  const CUresult result = api.pointer_attributes(names.size(), names.data(), values.data(),
                                                 reinterpret_cast<CUdeviceptr>(address));
  return result == CUDA_SUCCESS ? facts : PointerFacts{};
}

/// Linux reads the signal mask before it rejects the request, so this probes without a fault.
bool cpu_can_read(const void* address) {
  constexpr std::uintptr_t mask_bytes = 8;
  const std::uintptr_t word = reinterpret_cast<std::uintptr_t>(address) / mask_bytes * mask_bytes;
  return syscall(SYS_rt_sigprocmask, -1, word, nullptr, mask_bytes) == 0 || errno != EFAULT;
}

/// Whether the program has mapped it with `cuMemMap`, as PyTorch's expandable segments are.
bool is_user_vmm(const PointerFacts& facts, std::uintptr_t address) {
  if (!facts.on_gpu_only() || facts.ipc_capable != 0) return false;
  CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
  CUmemoryPool pool = nullptr;
  void* value = static_cast<void*>(&pool);
  return driver().pointer_attributes(1, &name, &value, address) != CUDA_SUCCESS || pool == nullptr;
}

/// Where the memory that starts at `first` ends, or at least `wanted`. Such ranges may adjoin.
std::uintptr_t end_of_memory(const PointerFacts& facts, std::uintptr_t first, std::size_t wanted) {
  std::uintptr_t end = facts.start + facts.bytes;
  if (end - first >= wanted || !is_user_vmm(facts, first)) return end;
  while (end - first < wanted) {
    const PointerFacts next = look_up(driver(), reinterpret_cast<const void*>(end));
    if (!is_user_vmm(next, end) || next.start + next.bytes <= end) break;
    end = next.start + next.bytes;
  }
  return end;
}

}  // namespace

std::optional<IpcAllocation> find_ipc_capable(const void* data) {
  const PointerFacts facts = look_up(driver(), data);
  if (!facts.on_gpu_only()) return std::nullopt;
  if (facts.ipc_capable == 0) return find_exportable(data);
  return IpcAllocation{facts.identity, facts.start, facts.bytes};
}

bool is_within_reach(std::uintptr_t address) {
  CUpointer_attribute name = CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
  CUdeviceptr here = 0;
  void* value = &here;
  return driver().pointer_attributes(1, &name, &value, address) == CUDA_SUCCESS && here == address;
}

BufferCheck::BufferCheck(const GpuDevice& gpu)
    : gpu_(gpu),
      reaches_pageable_memory_(gpu.attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0) {}

void BufferCheck::require_reachable(const char* argument, const void* data, std::size_t bytes,
                                    cudaStream_t stream) {
  const auto first = reinterpret_cast<std::uintptr_t>(data);
  const auto holds = [&](const Allocation& known) {
    return first >= known.start && first < known.end && bytes <= known.end - first;
  };
  if (bytes == 0 || std::ranges::any_of(recent_, holds)) return;
  const OnGpu on(gpu_);
  const PointerFacts facts = look_up(driver(), data);
  const auto refuse = [&](const auto&... reason) {
    // What a graph allocates has no memory behind it yet, or still has an earlier graph's.
    if (facts.ipc_capable == 0 && capture_of(stream) != 0 && !cpu_can_read(data)) return;
    throw InvalidArgumentError(concat(argument, " (", data, ") ", reason...));
  };
  if (facts.type == 0) {
    if (!cpu_can_read(data)) return refuse("is not memory that CUDA or the CPU knows");
    if (reaches_pageable_memory_) return;
    return refuse("is ordinary host memory, but the communicator is on cuda:", gpu_.index());
  }
  if (!facts.on_gpu_only()) return;
  if (facts.device != gpu_.ordinal() && !is_within_reach(first)) {
    return refuse("is on cuda:", facts.device, ", but the communicator is on cuda:", gpu_.index(),
                  ", which has no peer access to it");
  }
  const Allocation allocation{facts.start, end_of_memory(facts, first, bytes)};
  if (!holds(allocation))
    return refuse("has ", bytes, " bytes, but its allocation ends after ", allocation.end - first);
  recent_[seen_++ % recent_.size()] = allocation;
}

std::optional<int> device_of(const void* address) {
  const Driver* api = driver_if_loaded();
  if (api == nullptr) return std::nullopt;
  const PointerFacts facts = look_up(*api, address);
  return facts.on_gpu_only() ? std::optional{facts.device} : std::nullopt;
}

void fill_output(const Call& call, int rank, int ranks, const GpuDevice& gpu) noexcept try {
  const OnGpu on(gpu);
  const algorithms::OwnedRoute route(call, rank, ranks);
  const auto fill = [&](std::byte* data, std::size_t bytes) {
    cudaMemsetAsync(data, 0xFF, bytes, static_cast<cudaStream_t>(call.stream.handle));
  };
  if (const FusedNorm* norm = call.norm.get())
    return for_each_result(*norm, algorithms::results_of(*norm, call.output), norm->rows, fill);
  algorithms::for_each_written(call.kind, route.get(), call.input, call.output, rank, ranks, fill);
} catch (const std::exception&) {
  // The caller is about to hear of the failure.
}

void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  const OnGpu on(
      GpuDevice::get(device_of(to).value_or(device_of(from).value_or(current_device()))));
  auto* handle = static_cast<cudaStream_t>(stream.handle);
  const std::string action = concat("copy ", bytes, " bytes from ", from, " to ", to);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle), action);
  check(cudaStreamSynchronize(handle), action);
}

}  // namespace allfold::gpu

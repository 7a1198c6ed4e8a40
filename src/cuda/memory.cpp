// The caller's memory: what kind it is, and allocation on the caller's behalf.
#include "cuda/memory.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "allfold/error.hpp"
#include "base/process.hpp"
#include "base/text.hpp"
#include "cuda/entry.hpp"
#include "cuda/gpu.hpp"
#include "cuda/lender.hpp"
#include "cuda/rest.hpp"

namespace allfold::cuda {
namespace {

/// All zeroes for memory that CUDA does not know.
struct PointerFacts {
  unsigned type = 0;
  int device = 0;
  unsigned managed = 0;
  CUdeviceptr start = 0;
  std::size_t bytes = 0;
  unsigned long long identity = 0;
  unsigned lendable = 0;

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
  std::array<void*, names.size()> values{&facts.type,    &facts.device, &facts.managed,
                                         &facts.start,   &facts.bytes,  &facts.identity,
                                         &facts.lendable};
  const CUresult result = api.pointer_attributes(names.size(), names.data(), values.data(),
                                                 reinterpret_cast<CUdeviceptr>(address));
  return result == CUDA_SUCCESS ? facts : PointerFacts{};
}

struct Allocations {
  struct Owned {
    const Gpu* gpu;
    Promise promise;
  };

  std::mutex mutex;
  std::map<void*, Owned> owners;
  /// By identity.
  std::map<std::uint64_t, std::weak_ptr<void>> promises;
};

/// It may wait for the whole of `gpu`, as `cudaMalloc` and `cudaFree` may.
void unmap_what_peers_freed(const Gpu& gpu) {
  Lender::settle_all(&gpu);
  release_what_is_due();
}

}  // namespace

std::optional<Allocated> find_lendable(const void* data) {
  const PointerFacts facts = look_up(driver(), data);
  if (!facts.on_gpu_only() || facts.lendable == 0) return std::nullopt;
  return Allocated{facts.identity, facts.start, facts.bytes};
}

bool is_within_reach(std::uintptr_t address) {
  CUpointer_attribute name = CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
  CUdeviceptr here = 0;
  void* value = &here;
  return driver().pointer_attributes(1, &name, &value, address) == CUDA_SUCCESS && here == address;
}

Promise make_promise(const void* data) {
  const std::optional<Allocated> allocation = find_lendable(data);
  if (!allocation) return nullptr;
  auto& allocations = per_process<Allocations>();
  const std::lock_guard lock(allocations.mutex);
  std::weak_ptr<void>& entry = allocations.promises[allocation->identity];
  Promise promise = entry.lock();
  if (promise) return promise;
  entry = promise = Promise(&allocations, [identity = allocation->identity](Allocations*) {
    // A forked child has a table of its own.
    auto& current = per_process<Allocations>();
    const std::lock_guard held(current.mutex);
    const auto own = current.promises.find(identity);
    if (own != current.promises.end() && own->second.expired()) current.promises.erase(own);
  });
  return promise;
}

Promise promise_of(const Allocated& allocation) {
  auto& allocations = per_process<Allocations>();
  const std::lock_guard lock(allocations.mutex);
  const auto entry = allocations.promises.find(allocation.identity);
  return entry != allocations.promises.end() ? entry->second.lock() : nullptr;
}

bool any_allocation_is_promised() {
  auto& allocations = per_process<Allocations>();
  const std::lock_guard lock(allocations.mutex);
  return !allocations.promises.empty();
}

void BufferCheck::require_reachable(const char* argument, const void* data, std::size_t bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(data);
  const auto holds = [&](const Allocation& known) {
    return first >= known.start && first < known.end && bytes <= known.end - first;
  };
  if (bytes == 0 || std::ranges::any_of(recent_, holds)) return;
  const PointerFacts facts = look_up(driver(), data);
  if (facts.type == 0) {
    throw InvalidArgumentError(concat(argument, " (", data, ") is ordinary host memory, but the ",
                                      "communicator is on cuda:", device_));
  }
  if (!facts.on_gpu_only()) return;
  if (facts.device != device_) {
    throw InvalidArgumentError(concat(argument, " (", data, ") is on cuda:", facts.device,
                                      ", but the communicator is on cuda:", device_));
  }
  const Allocation allocation{facts.start, facts.start + facts.bytes};
  if (!holds(allocation)) {
    throw InvalidArgumentError(concat(argument, " (", data, ") has ", bytes, " bytes, but its ",
                                      "allocation ends after ", allocation.end - first));
  }
  recent_[seen_++ % recent_.size()] = allocation;
}

std::optional<int> device_of(const void* address) {
  const Driver* api = driver_if_loaded();
  if (api == nullptr) return std::nullopt;
  const PointerFacts facts = look_up(*api, address);
  return facts.on_gpu_only() ? std::optional{facts.device} : std::nullopt;
}

void* allocate(std::size_t bytes, int device) {
  const Gpu& gpu = Gpu::get(device);
  const OnGpu on(gpu);
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  cudaError_t result = cudaMalloc(&memory, bytes);
  if (result == cudaErrorMemoryAllocation) {
    unmap_what_peers_freed(gpu);
    result = cudaMalloc(&memory, bytes);
  }
  check(result, concat("allocate ", spell_bytes(bytes), " on cuda:", device));
  if (memory == nullptr) return nullptr;
  Promise promise = make_promise(memory);
  auto& allocations = per_process<Allocations>();
  const std::lock_guard lock(allocations.mutex);
  allocations.owners[memory].gpu = &gpu;
  // A promise that was left there must end after the lock, which its end takes.
  allocations.owners[memory].promise.swap(promise);
  return memory;
}

bool deallocate(void* memory) {
  auto& allocations = per_process<Allocations>();
  std::unique_lock lock(allocations.mutex);
  auto owner = allocations.owners.extract(memory);
  lock.unlock();
  if (owner.empty()) return false;
  const OnGpu on(*owner.mapped().gpu);
  const RelaxedCapture relaxed;
  cudaFree(memory);
  owner.mapped().promise.reset();
  unmap_what_peers_freed(*owner.mapped().gpu);
  return true;
}

void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  const OnGpu on(Gpu::get(device_of(to).value_or(device_of(from).value_or(current_device()))));
  auto* handle = static_cast<cudaStream_t>(stream.handle);
  const std::string action = concat("copy ", bytes, " bytes from ", from, " to ", to);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle), action);
  check(cudaStreamSynchronize(handle), action);
}

}  // namespace allfold::cuda

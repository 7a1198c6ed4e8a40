// Memory whose life the library can extend: its own allocations, and registrations with an owner.
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "gpu/memory/deferred_free.hpp"
#include "gpu/memory/exportable.hpp"
#include "gpu/memory/ipc_exporter.hpp"
#include "gpu/memory/memory.hpp"
#include "gpu/runtime/backend.hpp"
#include "util/back_off.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

/// How long an allocation that does not fit waits for memory that has been given up.
constexpr std::chrono::seconds wait_for_deferred_frees{2};

void free_either_kind(void* data) {
  if (!free_exportable(data)) cudaFree(data);
}

/// From `cudaMalloc` or `malloc_exportable`. Whoever lets go of it last has it freed.
struct DeviceMemory {
  explicit DeviceMemory(const GpuDevice& gpu) : gpu(gpu) {}
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  const GpuDevice& gpu;
  void* data = nullptr;
};

struct Allocations {
  struct Owned {
    std::shared_ptr<DeviceMemory> memory;
    std::shared_ptr<const BufferRegistration> registration;
  };

  std::mutex mutex;
  std::map<void*, Owned> by_address;
  /// How many have been deallocated, but not yet freed.
  std::atomic<int> deferred{0};
};

DeviceMemory::~DeviceMemory() {
  if (data == nullptr) return;
  release_later(gpu, [address = data] {
    free_either_kind(address);
    --per_process<Allocations>().deferred;
  });
}

/// It may wait for the whole of `gpu`, as `cudaMalloc` and `cudaFree` may.
void reclaim_memory(const GpuDevice& gpu) {
  IpcExporter::reclaim_all(&gpu);
  drop_now();
  release_now(&gpu);
}

/// By identity.
using BufferRegistrations =
    Guarded<std::multimap<std::uint64_t, std::weak_ptr<const BufferRegistration>>>;

void forget_expired_registrations(std::uint64_t identity) {
  // A forked child has a table of its own.
  auto& [mutex, registrations] = per_process<BufferRegistrations>();
  const std::lock_guard lock(mutex);
  for (auto [entry, end] = registrations.equal_range(identity); entry != end;)
    entry = entry->second.expired() ? registrations.erase(entry) : std::next(entry);
}

/// `identity` is the allocation's. The result's end wakes the exporters, and calls no CUDA
/// function.
std::shared_ptr<const BufferRegistration> make_registration(std::uint64_t identity,
                                                            BufferRegistration registration) {
  std::shared_ptr<const BufferRegistration> made(new BufferRegistration(std::move(registration)),
                                                 [identity](const BufferRegistration* ended) {
                                                   forget_expired_registrations(identity);
                                                   IpcExporter::wake_all();
                                                   delete ended;
                                                 });
  auto& [mutex, registrations] = per_process<BufferRegistrations>();
  const std::lock_guard lock(mutex);
  registrations.emplace(identity, made);
  return made;
}

}  // namespace

std::shared_ptr<const BufferRegistration> registration_of(std::uint64_t identity) {
  auto& [mutex, registrations] = per_process<BufferRegistrations>();
  const std::lock_guard lock(mutex);
  for (auto [entry, end] = registrations.equal_range(identity); entry != end; ++entry) {
    if (auto registration = entry->second.lock()) return registration;
  }
  return nullptr;
}

bool any_allocation_is_registered() {
  auto& [mutex, registrations] = per_process<BufferRegistrations>();
  const std::lock_guard lock(mutex);
  return !registrations.empty();
}

void* allocate(std::size_t bytes, int device, bool exportable) {
  const GpuDevice& gpu = GpuDevice::get(device);
  const OnGpu on(gpu);
  const RelaxedCapture relaxed;
  auto& allocations = per_process<Allocations>();
  Allocations::Owned owned{.memory = std::make_shared<DeviceMemory>(gpu), .registration = nullptr};
  void* data = nullptr;
  const auto attempt = [&, maps = exportable && supports_exportable(gpu)] {
    return maps ? malloc_exportable(gpu, &data, bytes) : cudaMalloc(&data, bytes);
  };
  cudaError_t result = attempt();
  const Clock::time_point deadline = Clock::now() + wait_for_deferred_frees;
  const auto is_decided = [&] {
    if (result != cudaErrorMemoryAllocation) return true;
    reclaim_memory(gpu);
    const bool more_may_come = allocations.deferred > 0 && Clock::now() < deadline;
    result = attempt();
    return !more_may_come;
  };
  poll_until(spin_then_sleep, is_decided);
  check(result, concat("allocate ", format_bytes(bytes), " on cuda:", device));
  if (data == nullptr) return nullptr;
  if (const auto allocation = find_ipc_capable(data))
    owned.registration = make_registration(allocation->identity, {owned.memory, true});
  const std::lock_guard lock(allocations.mutex);
  Allocations::Owned& entry = allocations.by_address[data];
  // The program may have freed an earlier allocation at this address with `cudaFree`.
  if (entry.memory) entry.memory->data = nullptr;
  std::swap(entry, owned);
  return entry.memory->data = data;
}

std::shared_ptr<std::byte> allocate_scratch(std::size_t bytes, int device) {
  const GpuDevice& gpu = GpuDevice::get(device);
  const OnGpu on(gpu);
  const RelaxedCapture relaxed;
  return allocate_on(gpu, bytes);
}

bool deallocate(void* memory) {
  auto& allocations = per_process<Allocations>();
  std::unique_lock lock(allocations.mutex);
  auto entry = allocations.by_address.extract(memory);
  lock.unlock();
  if (entry.empty()) return false;
  Allocations::Owned& owned = entry.mapped();
  const OnGpu on(owned.memory->gpu);
  const RelaxedCapture relaxed;
  owned.registration.reset();
  reclaim_memory(owned.memory->gpu);
  if (owned.memory.use_count() == 1) {
    free_either_kind(std::exchange(owned.memory->data, nullptr));
  } else {
    ++allocations.deferred;
  }
  return true;
}

std::shared_ptr<void> register_memory(const void* data, std::shared_ptr<const void> owner) {
  const std::optional<IpcAllocation> allocation = find_ipc_capable(data);
  if (!allocation || owner.use_count() == 0) return nullptr;
  const auto earlier = registration_of(allocation->identity);
  if (earlier && earlier->lasts_until_freed) return nullptr;
  auto registration = make_registration(allocation->identity, {std::move(owner), false});
  void* const handle = const_cast<BufferRegistration*>(registration.get());
  return {handle, [registration = std::move(registration)](void* /*handle*/) mutable {
            registration.reset();
            IpcExporter::reclaim_all(nullptr);
            if (Sequence::all_have_finished()) drop_now();
          }};
}

}  // namespace allfold::gpu

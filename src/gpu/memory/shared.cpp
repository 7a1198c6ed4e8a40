#include "gpu/memory/shared.hpp"

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "allfold/error.hpp"
#include "bootstrap/shared_memory.hpp"
#include "gpu/memory/deferred_free.hpp"
#include "gpu/memory/exportable.hpp"
#include "gpu/runtime/gpu.hpp"
#include "util/math.hpp"
#include "util/posix.hpp"
#include "util/text.hpp"

namespace allfold::gpu {

/// This process's addresses for the regions. A mapping holds a reference to the memory behind it,
/// which, unlike legacy IPC, outlives the process that made it.
class AddressRange {
 public:
  AddressRange(const GpuDevice& gpu, int ranks, std::size_t stride)
      : gpu_(gpu), ranks_(ranks), stride_(stride) {
    check(driver().reserve_addresses(&base_, bytes() + stride_, mapping_unit, 0, 0),
          "reserve GPU addresses");
  }
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange() {
    const OnGpu on(gpu_);
    const RelaxedCapture relaxed;
    unmap_all();
    driver().free_addresses(base_, bytes() + stride_);
  }

  [[nodiscard]] std::byte* base() const { return reinterpret_cast<std::byte*>(base_); }

  /// Allocates `rank`'s region on `gpu`, and fills in `exported` unless it is null. Throws
  /// ResourceError for lack of memory, and returns false for any other refusal.
  bool create(int rank, const GpuDevice& gpu, Descriptor* exported) {
    CUmemAllocationProp properties = memory_on(gpu);
    if (exported != nullptr) properties.requestedHandleTypes = as_descriptor;
    CUmemGenericAllocationHandle memory = 0;
    const CUresult result = driver().create_memory(&memory, stride_, &properties, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
      check(result,
            concat("allocate ", format_bytes(stride_), " of scratch on cuda:", gpu.index()));
    }
    if (result != CUDA_SUCCESS) return false;
    if (exported != nullptr) *exported = export_handle(memory);
    return adopt(rank, memory) && (exported == nullptr || *exported);
  }

  void import(int rank, const Descriptor& file) {
    CUmemGenericAllocationHandle memory = 0;
    if (import_handle(file, memory)) adopt(rank, memory);
  }

  void unmap_all() {
    opened_to_.clear();
    for (const int rank : std::exchange(mapped_, {})) driver().unmap(address(rank), stride_);
  }

  /// False if a region is missing, or out of `gpu`'s reach.
  [[nodiscard]] bool open_to(const GpuDevice& gpu) {
    const std::lock_guard lock(mutex_);
    // Logical GPUs are one device to the driver.
    if (opened_to_.contains(gpu.ordinal())) return true;
    if (std::ssize(mapped_) != ranks_ ||
        grant_access(gpu.ordinal(), base_, bytes()) != CUDA_SUCCESS)
      return false;
    opened_to_.insert(gpu.ordinal());
    return true;
  }

 private:
  [[nodiscard]] std::size_t bytes() const { return ranks_ * stride_; }
  [[nodiscard]] CUdeviceptr address(int rank) const { return base_ + rank * stride_; }

  bool adopt(int rank, CUmemGenericAllocationHandle memory) {
    const std::lock_guard lock(mutex_);
    if (driver().map(address(rank), stride_, 0, memory, 0) == CUDA_SUCCESS) mapped_.insert(rank);
    driver().release_memory(memory);
    return mapped_.contains(rank);
  }

  const GpuDevice& gpu_;
  int ranks_;
  std::size_t stride_;
  CUdeviceptr base_ = 0;
  /// The process's ranks map and grant access one at a time.
  std::mutex mutex_;
  std::set<int> mapped_;
  /// By CUDA's ordinal.
  std::set<int> opened_to_;
};

namespace {

/// A mapping of shared host memory that every GPU's kernels can reach.
class PinnedMemory {
 public:
  PinnedMemory(const GpuDevice& gpu, const bootstrap::SharedMemory& memory)
      : gpu_(gpu), mapping_(memory.fd(), 0, memory.size(), Mapping::Access::read_write) {
    constexpr unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped;
    check(cudaHostRegister(data(), memory.size(), flags),
          concat("pin ", format_bytes(memory.size()), " of host memory"));
  }
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;
  ~PinnedMemory() {
    release_when_idle(gpu_, [mapping = std::make_shared<Mapping>(std::move(mapping_))] {
      cudaHostUnregister(mapping->data());
    });
  }

  [[nodiscard]] std::byte* data() const { return mapping_.data(); }

 private:
  const GpuDevice& gpu_;
  Mapping mapping_;
};

/// Once each rank has tried to make its region, and to export it as `own`. Returns the ranks that
/// could not, or else those that cannot map or reach another's.
std::vector<int> map_peers(const Setup& setup, AddressRange& range, bool was_made,
                           const Descriptor& own) {
  if (std::vector<int> refused = ranks_where(setup, !was_made); !refused.empty()) return refused;
  const auto& [bootstrap, team, gpu, placement] = setup;
  if (!placement.one_process) {
    bootstrap.share_descriptors(own.get(),
                                [&, leads = placement.leads_process](int rank, Descriptor file) {
                                  if (leads && file) range.import(rank, file);
                                });
  }
  bootstrap.barrier();
  const bool leads_launch_group = placement.launch_group.front() == bootstrap.rank();
  return ranks_where(setup, leads_launch_group && !range.open_to(gpu));
}

}  // namespace

std::vector<int> ranks_where(const Setup& setup, bool condition) {
  const std::vector<char> all = setup.bootstrap.all_gather<char>(condition ? 1 : 0);
  std::vector<int> ranks;
  for (int rank = 0; rank < setup.team.size(); ++rank) {
    if (all[rank] != 0) ranks.push_back(setup.team.in_communicator(rank));
  }
  std::ranges::sort(ranks);
  return ranks;
}

Regions share_host_memory(const Setup& setup, int part, std::size_t bytes) {
  const auto memory = setup.bootstrap.share_memory("allfold-gpu", setup.bootstrap.size() * bytes,
                                                   bootstrap::SharedMemory::File::kept);
  const auto pinned = once_in_process<PinnedMemory>(setup.team.id(), part, setup.gpu, *memory);
  Regions regions{.on_host = pinned->data(), .stride = bytes, .keeper = pinned};
  check(cudaHostGetDevicePointer(reinterpret_cast<void**>(&regions.base), pinned->data(), 0),
        "map host memory");
  return regions;
}

Regions share_gpu_memory(const Setup& setup, std::size_t bytes) {
  const auto& [bootstrap, team, gpu, placement] = setup;
  const int can_map = gpu.attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  if (!all_succeeded(setup, can_map != 0)) return {};
  const std::size_t stride = round_up(bytes, mapping_unit);
  const auto range = once_in_process<AddressRange>(team.id(), 0, gpu, bootstrap.size(), stride);
  Descriptor own;
  const bool was_made =
      range->create(bootstrap.rank(), gpu, placement.one_process ? nullptr : &own);
  if (!map_peers(setup, *range, was_made, own).empty()) return {};
  return {.base = range->base(), .stride = stride, .keeper = range, .range = range.get()};
}

void unmap_gpu_memory(const Setup& setup, const Regions& regions) {
  setup.bootstrap.barrier();
  if (setup.placement.leads_process) regions.range->unmap_all();
  // A region is freed when the last process unmaps it.
  setup.bootstrap.barrier();
}

std::optional<Error> remap_gpu_memory(const Setup& setup, const Regions& regions) {
  const auto& [bootstrap, team, gpu, placement] = setup;
  Descriptor own;
  bool has_room = true;
  bool was_made = false;
  try {
    was_made = regions.range->create(bootstrap.rank(), gpu, placement.one_process ? nullptr : &own);
  } catch (const ResourceError&) {
    has_room = false;
  }
  std::vector<int> short_ranks = ranks_where(setup, !has_room);
  if (short_ranks.empty()) {
    const std::vector<int> refused = map_peers(setup, *regions.range, was_made, own);
    if (refused.empty()) return std::nullopt;
    throw CudaError(concat("resume: the ranks can no longer map each other's GPU memory; ",
                           "the driver refused ", format_ranks(refused)),
                    refused);
  }
  own = {};
  unmap_gpu_memory(setup, regions);
  return shortage_error(std::move(short_ranks), regions.stride);
}

Error shortage_error(std::vector<int> ranks, std::size_t bytes) {
  const std::string message =
      concat("resume: ", format_ranks(ranks), " could not allocate ", format_bytes(bytes),
             " of GPU memory; free some, and resume again");
  return ResourceError(message, std::move(ranks));
}

}  // namespace allfold::gpu

#include "gpu/memory/shared.hpp"

#include <atomic>
#include <mutex>
#include <vector>

#include "gpu/memory/exportable.hpp"
#include "util/text.hpp"

namespace allfold::gpu {

#if CUDA_VERSION >= 12020

namespace {

#define ALLFOLD_OPTIONAL(function) \
  reinterpret_cast<decltype(&(function))>(find_in_driver(#function))

struct MulticastDriver {
  decltype(&cuMulticastCreate) create = ALLFOLD_OPTIONAL(cuMulticastCreate);
  decltype(&cuMulticastAddDevice) add_device = ALLFOLD_OPTIONAL(cuMulticastAddDevice);
  decltype(&cuMulticastBindAddr) bind = ALLFOLD_OPTIONAL(cuMulticastBindAddr);
  decltype(&cuMulticastUnbind) unbind = ALLFOLD_OPTIONAL(cuMulticastUnbind);

  [[nodiscard]] bool is_complete() const {
    return create != nullptr && add_device != nullptr && bind != nullptr && unbind != nullptr;
  }
};

#undef ALLFOLD_OPTIONAL

/// One process's hold on the multicast object. One rank of the process takes each step, unless it
/// names a GPU.
class MulticastView {
 public:
  MulticastView(const GpuDevice& gpu, Regions regions, int ranks)
      : gpu_(gpu), regions_(std::move(regions)), ranks_(ranks) {}
  MulticastView(const MulticastView&) = delete;
  MulticastView& operator=(const MulticastView&) = delete;
  ~MulticastView() {
    const OnGpu on(gpu_);
    const RelaxedCapture relaxed;
    if (mapped_) driver().unmap(address(ranks_), regions_.stride);
    if (stays_bound_) bound_.clear();
    for (const CUdevice device : bound_) api_.unbind(object_, device, 0, regions_.stride);
    if (held_) driver().release_memory(object_);
  }

  [[nodiscard]] bool is_possible(const GpuDevice& gpu) const {
    return api_.is_complete() &&
           device_attribute(gpu.index(), CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) != 0;
  }

  /// Fills in `exported` unless it is null.
  CUresult create(Descriptor* exported) {
    CUmulticastObjectProp properties{};
    properties.numDevices = ranks_;
    properties.size = regions_.stride;
    if (exported != nullptr) properties.handleTypes = as_descriptor;
    const CUresult result = api_.create(&object_, &properties);
    held_ = result == CUDA_SUCCESS;
    if (held_ && exported != nullptr) *exported = export_handle(object_);
    return result;
  }

  void import(const Descriptor& file) { held_ = import_handle(file, object_); }

  [[nodiscard]] CUresult add(const GpuDevice& gpu) const {
    return held_ ? api_.add_device(object_, device_at(gpu.index())) : CUDA_ERROR_INVALID_HANDLE;
  }

  // These two would wait for ever for a GPU that has not been added.
  CUresult bind(const GpuDevice& gpu, int rank) {
    const CUresult result = api_.bind(object_, 0, address(rank), regions_.stride, 0);
    const std::lock_guard lock(mutex_);
    if (result == CUDA_SUCCESS) bound_.push_back(device_at(gpu.index()));
    return result;
  }
  CUresult map() {
    const CUresult result = driver().map(address(ranks_), regions_.stride, 0, object_, 0);
    mapped_ = result == CUDA_SUCCESS;
    return result;
  }

  [[nodiscard]] CUresult open_to(const GpuDevice& gpu) const {
    return grant_access(gpu, address(ranks_), regions_.stride);
  }

  /// Leaves the unbinding to the last process that releases the object. Any rank.
  void stay_bound() { stays_bound_ = true; }

 private:
  [[nodiscard]] CUdeviceptr address(int region) const {
    return reinterpret_cast<CUdeviceptr>(regions_.base) + region * regions_.stride;
  }

  MulticastDriver api_;
  const GpuDevice& gpu_;
  Regions regions_;
  int ranks_;
  CUmemGenericAllocationHandle object_ = 0;
  bool held_ = false;
  bool mapped_ = false;
  std::atomic<bool> stays_bound_ = false;
  std::mutex mutex_;
  std::vector<CUdevice> bound_;
};

/// Whether a step worked on every rank; a warning says if not.
bool worked_everywhere(bootstrap::Bootstrap& bootstrap, const char* step, CUresult own) {
  for (int rank = 0; const CUresult result : bootstrap.all_gather(own)) {
    try {
      check(result, concat(step, " for multicast on rank ", rank++));
    } catch (const Error& error) {
      log_once(LogLevel::warn, concat(error.what(), "; the GPUs add instead"));
      return false;
    }
  }
  return true;
}

}  // namespace

std::shared_ptr<void> map_multicast(const Setup& setup, const Regions& regions,
                                    const health::Team& team) {
  bootstrap::Bootstrap& bootstrap = setup.bootstrap;
  const GpuDevice& gpu = setup.gpu;
  const bool leads = setup.placement.leads_process;
  const bool one_process = setup.placement.one_process;
  const auto view =
      once_in_process<MulticastView>(setup.team.id(), 0, gpu, regions, bootstrap.size());
  if (!all_succeeded(bootstrap, view->is_possible(gpu))) {
    log_once(LogLevel::info, "the GPUs have no multicast, so relaxed mode changes nothing");
    return nullptr;
  }
  const auto worked = [&](const char* step, CUresult result) {
    return worked_everywhere(bootstrap, step, result);
  };

  Descriptor file;
  const CUresult created =
      bootstrap.rank() == 0 ? view->create(one_process ? nullptr : &file) : CUDA_SUCCESS;
  if (!worked("create an object", created)) return nullptr;
  if (!one_process) {
    bootstrap.share_descriptors(file.get(), [&](int /*rank*/, Descriptor offered) {
      if (leads && offered) view->import(offered);
    });
    bootstrap.barrier();
  }
  const bool ready = worked("add the GPU", view->add(gpu)) &&
                     worked("bind memory", view->bind(gpu, bootstrap.rank())) &&
                     worked("map memory", leads ? view->map() : CUDA_SUCCESS) &&
                     worked("grant access", view->open_to(gpu));
  if (!ready) return nullptr;
  // After a failure, a late peer's kernel may yet find this rank's hop, and use the view.
  return {view.get(), [view, &team](void* /*view*/) {
            if (team.failed()) view->stay_bound();
          }};
}

#else

std::shared_ptr<void> map_multicast(const Setup& /*setup*/, const Regions& /*regions*/,
                                    const health::Team& /*team*/) {
  return nullptr;
}

#endif

}  // namespace allfold::gpu

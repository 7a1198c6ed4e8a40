#include "cuda/multicast.hpp"

#include <mutex>
#include <vector>

#include "cuda/mapping.hpp"
#include "cuda/once.hpp"

namespace allfold::cuda {

#if CUDA_VERSION >= 12010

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

/// One process's hold on the multicast object. Each step says whether it worked; one rank of the
/// process takes it, unless it names a GPU.
class MulticastView {
 public:
  MulticastView(const Gpu& gpu, Regions regions, int ranks)
      : gpu_(gpu), regions_(std::move(regions)), ranks_(ranks) {}
  MulticastView(const MulticastView&) = delete;
  MulticastView& operator=(const MulticastView&) = delete;
  ~MulticastView() {
    const OnGpu on(gpu_);
    const RelaxedCapture relaxed;
    if (mapped_) driver().unmap(address(ranks_), regions_.stride);
    for (const CUdevice device : bound_) api_.unbind(object_, device, 0, regions_.stride);
    if (held_) driver().release_memory(object_);
  }

  [[nodiscard]] bool is_possible(const Gpu& gpu) const {
    return api_.is_complete() &&
           device_attribute(gpu.index(), CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) != 0;
  }

  /// Fills in `exported` unless it is null.
  void create(Descriptor* exported) {
    CUmulticastObjectProp properties{};
    properties.numDevices = ranks_;
    properties.size = regions_.stride;
    if (exported != nullptr) properties.handleTypes = as_descriptor;
    held_ = api_.create(&object_, &properties) == CUDA_SUCCESS;
    if (held_ && exported != nullptr) *exported = export_handle(object_);
  }

  void import(const Descriptor& file) { held_ = import_handle(file, object_); }

  [[nodiscard]] bool add(const Gpu& gpu) const {
    return held_ && api_.add_device(object_, device_at(gpu.index())) == CUDA_SUCCESS;
  }

  // These two would wait for ever for a GPU that has not been added.
  [[nodiscard]] bool bind(const Gpu& gpu, int rank) {
    if (api_.bind(object_, 0, address(rank), regions_.stride, 0) != CUDA_SUCCESS) return false;
    const std::lock_guard lock(mutex_);
    bound_.push_back(device_at(gpu.index()));
    return true;
  }
  [[nodiscard]] bool map() {
    mapped_ = driver().map(address(ranks_), regions_.stride, 0, object_, 0) == CUDA_SUCCESS;
    return mapped_;
  }

  [[nodiscard]] bool open_to(const Gpu& gpu) const {
    return grant_access(gpu, address(ranks_), regions_.stride);
  }

 private:
  [[nodiscard]] CUdeviceptr address(int region) const {
    return reinterpret_cast<CUdeviceptr>(regions_.base) + region * regions_.stride;
  }

  MulticastDriver api_;
  const Gpu& gpu_;
  Regions regions_;
  int ranks_;
  CUmemGenericAllocationHandle object_ = 0;
  bool held_ = false;
  bool mapped_ = false;
  std::mutex mutex_;
  std::vector<CUdevice> bound_;
};

}  // namespace

std::shared_ptr<void> map_multicast(const Setup& setup, const Regions& regions) {
  control::Rendezvous& rendezvous = setup.rendezvous;
  const Gpu& gpu = setup.gpu;
  const bool leads = setup.placement.leads_process;
  const auto all = [&](bool success) { return all_succeeded(rendezvous, success); };
  auto view = once_in_process<MulticastView>(setup.job, 0, gpu, regions, rendezvous.size());
  if (!all(view->is_possible(gpu))) return nullptr;

  Descriptor file;
  if (rendezvous.rank() == 0) view->create(setup.placement.one_process ? nullptr : &file);
  if (!setup.placement.one_process) {
    rendezvous.share_descriptors(file.get(), [&](int /*rank*/, Descriptor offered) {
      if (leads && offered) view->import(offered);
    });
  }
  rendezvous.barrier();
  const bool ready = all(view->add(gpu)) && all(view->bind(gpu, rendezvous.rank())) &&
                     all(!leads || view->map()) && all(view->open_to(gpu));
  return ready ? view : nullptr;
}

#else

std::shared_ptr<void> map_multicast(const Setup& /*setup*/, const Regions& /*regions*/) {
  return nullptr;
}

#endif

}  // namespace allfold::cuda

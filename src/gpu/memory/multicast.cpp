// The NVSwitch's view of every rank's region at once.
#include <mutex>

#include "gpu/memory/exportable.hpp"
#include "gpu/memory/shared.hpp"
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

}  // namespace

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
    if (held_) driver().release_memory(object_);
  }

  /// Fills in `exported` unless it is null.
  CUresult create(Descriptor* exported) {
    CUmulticastObjectProp properties{};
    properties.numDevices = ranks_;
    properties.size = regions_.stride;
    if (exported != nullptr) properties.handleTypes = as_descriptor;
    const CUresult result = api_.create(&object_, &properties);
    held_ = result == CUDA_SUCCESS;
    if (!held_ || exported == nullptr) return result;
    *exported = export_handle(object_);
    return *exported ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
  }

  void import(const Descriptor& file) { held_ = import_handle(file, object_); }

  [[nodiscard]] CUresult add(const GpuDevice& gpu) const {
    return held_ ? api_.add_device(object_, gpu.device()) : CUDA_ERROR_INVALID_HANDLE;
  }

  // These two would wait for ever for a GPU that has not been added.
  [[nodiscard]] CUresult bind(int rank) const {
    return api_.bind(object_, 0, address(rank), regions_.stride, 0);
  }
  CUresult map() {
    const CUresult result = driver().map(address(ranks_), regions_.stride, 0, object_, 0);
    mapped_ = result == CUDA_SUCCESS;
    return result;
  }

  [[nodiscard]] CUresult open_to(const GpuDevice& gpu) {
    const std::lock_guard lock(granting_);
    return grant_access(gpu.ordinal(), address(ranks_), regions_.stride);
  }

  void unbind(const GpuDevice& gpu) const {
    api_.unbind(object_, gpu.device(), 0, regions_.stride);
  }

 private:
  [[nodiscard]] CUdeviceptr address(int region) const {
    return reinterpret_cast<CUdeviceptr>(regions_.of(region));
  }

  MulticastDriver api_;
  const GpuDevice& gpu_;
  Regions regions_;
  int ranks_;
  CUmemGenericAllocationHandle object_ = 0;
  bool held_ = false;
  bool mapped_ = false;
  std::mutex granting_;
};

bool supports_multicast(const GpuDevice& gpu) {
  return !gpu.is_logical() && MulticastDriver().is_complete() &&
         gpu.attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) != 0;
}

std::optional<Error> map_multicast(const Setup& setup, Regions& regions) {
  bootstrap::Bootstrap& bootstrap = setup.bootstrap;
  const GpuDevice& gpu = setup.gpu;
  const bool leads = setup.placement.leads_process;
  const bool one_process = setup.placement.one_process;
  const auto view =
      once_in_process<MulticastView>(setup.team.id(), 0, gpu, regions, bootstrap.size());
  std::optional<Error> refusal;
  // Every step must have worked on all ranks before any takes the next.
  const auto agree = [&](const char* step, CUresult own) {
    const std::vector<CUresult> results = bootstrap.all_gather(own);
    for (int member = 0; member < bootstrap.size() && !refusal; ++member) {
      if (results[member] == CUDA_SUCCESS) continue;
      const int rank = setup.team.in_communicator(member);
      refusal = CudaError(concat("could not ", step, " for multicast on rank ", rank, ": ",
                                 reason_for(results[member])),
                          {rank});
    }
  };

  Descriptor file;
  agree("create an object",
        bootstrap.rank() == 0 ? view->create(one_process ? nullptr : &file) : CUDA_SUCCESS);
  if (!refusal && !one_process) {
    bootstrap.share_descriptors(file.get(), [&](int /*rank*/, Descriptor offered) {
      if (leads && offered) view->import(offered);
    });
    bootstrap.barrier();
  }
  if (!refusal) agree("add the GPU", view->add(gpu));
  if (refusal) return refusal;
  const CUresult bound = view->bind(bootstrap.rank());
  agree("bind memory", bound);
  if (!refusal) agree("map memory", leads ? view->map() : CUDA_SUCCESS);
  if (!refusal) agree("grant access", view->open_to(gpu));
  if (!refusal) regions.multicast = view;
  if (refusal && bound == CUDA_SUCCESS) view->unbind(gpu);
  return refusal;
}

void unmap_multicast(const GpuDevice& gpu, Regions& regions) {
  if (const auto view = std::exchange(regions.multicast, nullptr)) view->unbind(gpu);
}

#else

bool supports_multicast(const GpuDevice& /*gpu*/) { return false; }
std::optional<Error> map_multicast(const Setup& /*setup*/, Regions& /*regions*/) {
  return CudaError("multicast needs a build with CUDA 12.2 or later");
}
void unmap_multicast(const GpuDevice& /*gpu*/, Regions& /*regions*/) {}

#endif

}  // namespace allfold::gpu

#include "gpu/runtime/gpu.hpp"

#include <dlfcn.h>

#include <cstdio>
#include <map>
#include <mutex>

#include "allfold/error.hpp"
#include "gpu/runtime/backend.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

// CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which headers before CUDA 12.3 lack.
constexpr auto mps_enabled = static_cast<CUdevice_attribute>(133);

/// Empty for a real GPU.
std::string logical_links_of(int index) {
  const std::vector<std::string> rows = logical_gpus();
  return index < std::ssize(rows) ? rows[index] : "";
}

/// How many the program sees, if CUDA counts `real` ones.
int count_gpus(int real) {
  const auto logical = static_cast<int>(logical_gpus().size());
  return real > 0 && logical > 0 ? logical : real;
}

int ordinal_of(int index) { return logical_gpus().empty() ? index : 0; }

CUdevice device_at(int index) {
  CUdevice device = 0;
  check(driver().device(&device, ordinal_of(index)), concat("find cuda:", index));
  return device;
}

int attribute_of(CUdevice device, CUdevice_attribute name) {
  int value = 0;
  return driver().device_attribute(&value, name, device) == CUDA_SUCCESS ? value : 0;
}

GpuUuid uuid_of(int index) {
  CUuuid uuid;
  check(driver().device_uuid(&uuid, device_at(index)), concat("identify cuda:", index));
  if (!logical_gpus().empty()) uuid.bytes[0] = static_cast<char>(uuid.bytes[0] ^ index);
  return std::to_array(uuid.bytes);
}

void require_device(int index) {
  keep_standard_descriptors_taken();
  int count = 0;
  check(cudaGetDeviceCount(&count), "start CUDA");
  count = count_gpus(count);
  if (index < 0 || index >= count) {
    throw InvalidArgumentError(
        concat("device is cuda:", index, ", but this process sees ", count, " GPU(s)"));
  }
}

/// Asks NVML, which also knows the GPUs that CUDA_VISIBLE_DEVICES hides. False if it cannot tell.
bool nvml_reports_nvlink(const GpuUuid& a, const GpuUuid& b) {
  // The toolkit need not have NVML's header. Its functions and statuses are 0 for success.
  constexpr int nvlink_capability = 2;
  constexpr int atomics_capability = 3;
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  const auto succeeds = [](const char* name, auto... arguments) {
    void* function = library != nullptr ? dlsym(library, name) : nullptr;
    return function != nullptr &&
           reinterpret_cast<int (*)(decltype(arguments)...)>(function)(arguments...) == 0;
  };
  const auto find = [&](const GpuUuid& uuid, void*& device) {
    std::string name = "GPU-" + to_hex(std::as_bytes(std::span{uuid}));
    for (const int dash : {12, 17, 22, 27}) name.insert(dash, "-");
    return succeeds("nvmlDeviceGetHandleByUUID", name.c_str(), &device);
  };
  void* from = nullptr;
  void* to = nullptr;
  const auto has = [&](int capability) {
    int status = -1;
    return succeeds("nvmlDeviceGetP2PStatus", from, to, capability, &status) && status == 0;
  };
  static const bool has_started = succeeds("nvmlInit_v2");
  return has_started && find(a, from) && find(b, to) && has(nvlink_capability) &&
         has(atomics_capability);
}

}  // namespace

const GpuDevice& GpuDevice::get(int index) {
  require_device(index);
  // They are known by their logical links too, since the variable may change.
  auto& [mutex, known] = per_process<Guarded<std::map<std::pair<int, std::string>, GpuDevice>>>();
  const std::lock_guard lock(mutex);
  return known.try_emplace({index, logical_links_of(index)}, index).first->second;
}

GpuDevice::GpuDevice(int index)
    : index_(index),
      logical_links_(logical_links_of(index)),
      device_(device_at(index)),
      uuid_(uuid_of(index)) {
  const std::string action = concat("open cuda:", index);
  check(driver().device_attribute(&multiprocessors_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                  device_),
        action);
  // Their kernels wait for each other, so all must be resident together.
  if (is_logical()) multiprocessors_ = std::max<int>(multiprocessors_ / logical_links_.size(), 1);
  check(driver().retain_primary_context(&context_, device_), action);
  const OnGpu on(*this);
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), action);
}

int GpuDevice::attribute(CUdevice_attribute name) const { return attribute_of(device_, name); }

bool GpuDevice::is_under_mps() const { return attribute(mps_enabled) != 0; }

Interconnect GpuDevice::interconnect_to(const GpuUuid& peer) const {
  if (peer == uuid_) return Interconnect::nvlink;
  for (int index = 0, count = device_count(); index < count; ++index) {
    if (uuid_of(index) != peer) continue;
    if (is_logical()) {
      if (logical_links_[index] == '-') return Interconnect::none;
      return logical_links_[index] == 'n' ? Interconnect::nvlink : Interconnect::pcie;
    }
    int has_atomics = 0;
    cudaDeviceGetP2PAttribute(&has_atomics, cudaDevP2PAttrNativeAtomicSupported, index_, index);
    return has_atomics != 0 ? Interconnect::nvlink : Interconnect::pcie;
  }
  return nvml_reports_nvlink(uuid_, peer) ? Interconnect::nvlink : Interconnect::pcie;
}

void GpuDevice::fill(std::byte* memory, std::size_t bytes, std::uint32_t word) const {
  const auto address = reinterpret_cast<CUdeviceptr>(memory);
  check(driver().fill_words(address, word, bytes / sizeof word, stream_), "fill scratch memory");
  check(cudaStreamSynchronize(stream_), "fill scratch memory");
}

void GpuDevice::copy(void* to, const void* from, std::size_t bytes, const char* action) const {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), action);
  check(cudaStreamSynchronize(stream_), action);
}

OnGpu::OnGpu(const GpuDevice& gpu) {
  driver().current_context(&previous_);
  changed_ = previous_ != gpu.context();
  // If this fails, so does the next call, which can say what it was for.
  if (changed_) driver().set_context(gpu.context());
}

OnGpu::~OnGpu() {
  if (changed_) driver().set_context(previous_);
}

bool built() { return true; }
bool overlooks_gpu() { return false; }

int device_count() {
  const StandardDescriptorGuard guard;
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess) {
    keep_standard_descriptors_taken();
    return count_gpus(count);
  }
  // The runtime calls a driver that is missing too old.
  if (result == cudaErrorNoDevice || result == cudaErrorStubLibrary || !driver_may_have_gpus())
    return 0;
  throw CudaError(concat("could not start CUDA: ", cudaGetErrorString(result),
                         " (Allfold was built with CUDA ", CUDART_VERSION / 1000, ".",
                         CUDART_VERSION % 1000 / 10, "; to use the CPU, set ALLFOLD_DEVICE=cpu)"));
}

int current_device() {
  keep_standard_descriptors_taken();
  int index = 0;
  check(cudaGetDevice(&index), "start CUDA");
  return ordinal_of(index);
}

std::string pci_address(int index) {
  const GpuDevice& gpu = GpuDevice::get(index);
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%04x:%02x:%02x.0",
                gpu.attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
                gpu.attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID),
                gpu.attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID));
  return text.data();
}

GpuInfo describe_device(int index) {
  require_device(index);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal_of(index)), "describe a GPU");
  GpuInfo info{.name = properties.name,
               .compute_capability = properties.major * 10 + properties.minor,
               .multiprocessors = properties.multiProcessorCount,
               .memory_bytes = properties.totalGlobalMem,
               .under_mps = attribute_of(device_at(index), mps_enabled) != 0,
               .peers = {}};
  const std::string logical_links = logical_links_of(index);
  for (int peer = 0; peer < device_count(); ++peer) {
    if (peer == index) continue;
    int reachable = !logical_links.empty() && logical_links[peer] != '-' ? 1 : 0;
    if (logical_links.empty())
      check(cudaDeviceCanAccessPeer(&reachable, index, peer), "describe a GPU");
    if (reachable != 0) info.peers.push_back(peer);
  }
  return info;
}

}  // namespace allfold::gpu

#include "gpu/runtime/gpu.hpp"

#include <map>
#include <mutex>

#include "allfold/error.hpp"
#include "gpu/runtime/backend.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

struct KnownGpus {
  std::mutex mutex;
  std::map<int, GpuDevice> by_index;
};

}  // namespace

CUdevice device_at(int index) {
  CUdevice device = 0;
  check(driver().device(&device, index), concat("find cuda:", index));
  return device;
}

std::array<char, 16> uuid_of(int index) {
  CUuuid uuid;
  check(driver().device_uuid(&uuid, device_at(index)), concat("identify cuda:", index));
  return std::to_array(uuid.bytes);
}

void require_device(int index) {
  keep_standard_descriptors_taken();
  int count = 0;
  check(cudaGetDeviceCount(&count), "start CUDA");
  if (index < 0 || index >= count) {
    throw InvalidArgumentError(
        concat("device is cuda:", index, ", but this process sees ", count, " GPU(s)"));
  }
}

int device_attribute(int index, CUdevice_attribute attribute) {
  int value = 0;
  return driver().device_attribute(&value, attribute, device_at(index)) == CUDA_SUCCESS ? value : 0;
}

bool under_mps(int index) {
  // CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which headers before CUDA 12.3 lack.
  constexpr auto mps_enabled = static_cast<CUdevice_attribute>(133);
  return device_attribute(index, mps_enabled) != 0;
}

const GpuDevice& GpuDevice::get(int index) {
  require_device(index);
  auto& known = per_process<KnownGpus>();
  const std::lock_guard lock(known.mutex);
  return known.by_index.try_emplace(index, index).first->second;
}

GpuDevice::GpuDevice(int index)
    : index_(index),
      uuid_(uuid_of(index)),
      multiprocessors_(device_attribute(index, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)) {
  const std::string action = concat("open cuda:", index);
  check(driver().retain_primary_context(&context_, device_at(index)), action);
  const OnGpu on(*this);
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), action);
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
    return count;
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
  return index;
}

GpuInfo describe_device(int index) {
  require_device(index);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe a GPU");
  GpuInfo info{.name = properties.name,
               .compute_capability = properties.major * 10 + properties.minor,
               .multiprocessors = properties.multiProcessorCount,
               .memory_bytes = properties.totalGlobalMem,
               .under_mps = under_mps(index),
               .peers = {}};
  for (int peer = 0; peer < device_count(); ++peer) {
    int reachable = 0;
    if (peer != index) check(cudaDeviceCanAccessPeer(&reachable, index, peer), "describe a GPU");
    if (reachable != 0) info.peers.push_back(peer);
  }
  return info;
}

}  // namespace allfold::gpu

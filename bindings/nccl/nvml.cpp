// This library links neither CUDA's driver nor NVML, so both are found at run time.
#include "nvml.hpp"

#include <dlfcn.h>

#include <array>

namespace allfold::nccl {
namespace {

/// Calls a function that returns 0 for success. False if it fails or is missing.
template <class... Arguments>
bool succeeds(void* library, const char* name, Arguments... arguments) {
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

}  // namespace

int nvml_index(int cuda_device) {
  if (cuda_device < 0) return -1;
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  static void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  static const bool has_started = succeeds(nvml, "nvmlInit_v2");
  int device = 0;
  std::array<char, 32> bus{};
  void* handle = nullptr;
  unsigned index = 0;
  const bool found =
      has_started && succeeds(driver, "cuDeviceGet", &device, cuda_device) &&
      succeeds(driver, "cuDeviceGetPCIBusId", bus.data(), static_cast<int>(bus.size()), device) &&
      succeeds(nvml, "nvmlDeviceGetHandleByPciBusId_v2", bus.data(), &handle) &&
      succeeds(nvml, "nvmlDeviceGetIndex", handle, &index);
  return found ? static_cast<int>(index) : -1;
}

}  // namespace allfold::nccl

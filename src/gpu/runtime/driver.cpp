#include "gpu/runtime/driver.hpp"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <optional>

#include "allfold/error.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

// cuda.h's macros turn a function's name into that of its current version.
#define ALLFOLD_QUOTE(text) #text
#define ALLFOLD_FIND(function) \
  reinterpret_cast<decltype(&(function))>(find(ALLFOLD_QUOTE(function)))

namespace allfold::gpu {
namespace {

constexpr const char* driver_file = "libcuda.so.1";

/// Nothing if the driver is too old.
std::optional<Driver> bind(void* library) {
  bool complete = true;
  const auto find = [&](const char* symbol) {
    void* address = dlsym(library, symbol);
    complete = complete && address != nullptr;
    return address;
  };
  const Driver found{ALLFOLD_FIND(cuCtxGetCurrent), ALLFOLD_FIND(cuCtxSetCurrent),
                     ALLFOLD_FIND(cuDeviceGet), ALLFOLD_FIND(cuDeviceGetAttribute),
                     // The first version, which CUDA 12's headers choose, gives all MIG slices of
                     // a card the same UUID.
                     reinterpret_cast<decltype(&cuDeviceGetUuid)>(find("cuDeviceGetUuid_v2")),
                     ALLFOLD_FIND(cuDevicePrimaryCtxRetain), ALLFOLD_FIND(cuEventDestroy),
                     ALLFOLD_FIND(cuGetErrorString), ALLFOLD_FIND(cuIpcCloseMemHandle),
                     ALLFOLD_FIND(cuIpcGetMemHandle), ALLFOLD_FIND(cuIpcOpenMemHandle),
                     ALLFOLD_FIND(cuMemAddressFree), ALLFOLD_FIND(cuMemAddressReserve),
                     ALLFOLD_FIND(cuMemCreate), ALLFOLD_FIND(cuMemExportToShareableHandle),
                     ALLFOLD_FIND(cuMemImportFromShareableHandle), ALLFOLD_FIND(cuMemMap),
                     ALLFOLD_FIND(cuMemRelease), ALLFOLD_FIND(cuMemSetAccess),
                     ALLFOLD_FIND(cuMemUnmap), ALLFOLD_FIND(cuMemsetD32Async),
                     ALLFOLD_FIND(cuPointerGetAttributes), ALLFOLD_FIND(cuStreamWaitValue32),
                     ALLFOLD_FIND(cuThreadExchangeStreamCaptureMode)};
  return complete ? std::optional{found} : std::nullopt;
}

/// How many libraries this process has ever loaded. Far cheaper than asking for one by name.
unsigned long long libraries_loaded() {
  unsigned long long count = 0;
  const auto read_count = [](dl_phdr_info* info, std::size_t /*size*/, void* result) {
    *static_cast<unsigned long long*>(result) = info->dlpi_adds;
    return 1;
  };
  dl_iterate_phdr(read_count, &count);
  return count;
}

[[noreturn]] void refuse(bool out_of_memory, std::string_view action, const char* reason) {
  const std::string message = concat("could not ", action, ": ", reason);
  if (out_of_memory) throw ResourceError(message);
  throw CudaError(message);
}

}  // namespace

const Driver* driver_if_loaded() {
  static std::atomic<const Driver*> known{nullptr};
  static std::atomic<unsigned long long> absent_at{0};
  if (const Driver* found = known.load(std::memory_order_acquire)) return found;
  const unsigned long long loaded = libraries_loaded();
  if (loaded == absent_at.load()) return nullptr;
  const StandardDescriptorGuard guard;
  void* library = dlopen(driver_file, RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) {
    absent_at = loaded;
    return nullptr;
  }
  static const std::optional<Driver> bound = bind(library);
  known.store(bound ? &*bound : nullptr, std::memory_order_release);
  return known;
}

const Driver& driver() {
  static const Driver& started = []() -> const Driver& {
    keep_standard_descriptors_taken();
    int count = 0;
    check(cudaGetDeviceCount(&count), "start CUDA");
    const Driver* found = driver_if_loaded();
    if (found == nullptr) throw CudaError("could not start CUDA: the driver is too old");
    return *found;
  }();
  return started;
}

bool driver_may_have_gpus() {
  void* library = dlopen(driver_file, RTLD_LAZY);
  if (library == nullptr) return false;
  const auto start = reinterpret_cast<decltype(&cuInit)>(dlsym(library, "cuInit"));
  const CUresult result = start != nullptr ? start(0) : CUDA_SUCCESS;
  return result != CUDA_ERROR_NO_DEVICE && result != CUDA_ERROR_STUB_LIBRARY;
}

void* find_in_driver(const char* symbol) {
  driver();
  static void* const library = dlopen(driver_file, RTLD_NOW | RTLD_NOLOAD);
  return dlsym(library, symbol);
}

void check(cudaError_t result, std::string_view action) {
  if (result == cudaSuccess) return;
  refuse(result == cudaErrorMemoryAllocation, action, cudaGetErrorString(result));
}

const char* reason_for(CUresult result) {
  const char* reason = nullptr;
  driver().error_string(result, &reason);
  return reason != nullptr ? reason : "unknown error";
}

void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS)
    refuse(result == CUDA_ERROR_OUT_OF_MEMORY, action, reason_for(result));
}

}  // namespace allfold::gpu

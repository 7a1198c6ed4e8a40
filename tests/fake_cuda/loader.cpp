// How the library finds things: the driver and NVML by `dlopen` and `dlsym`, which the linker
// redirects here, and its kernels by the names under which nvcc's code registers them.
#include <cxxabi.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "fake_cuda/state.hpp"

namespace allfold::fake {
namespace {

template <int GpuModel::*Uuid>
CUresult get_uuid(CUuuid* uuid, CUdevice device) {
  const ApiCall call("cuDeviceGetUuid");
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  if (gpu_at(device) == host) return CUDA_ERROR_INVALID_DEVICE;
  for (int i = 0; i < 16; ++i) uuid->bytes[i] = static_cast<char>(0x11 * i);
  uuid->bytes[0] = static_cast<char>(state().machine.gpus[gpu_at(device)].*Uuid);
  return CUDA_SUCCESS;
}

constexpr int nvml_not_found = 6;
constexpr int nvml_unknown_error = 999;

int start_nvml() { return ApiCall("nvmlInit_v2").is_refused() ? nvml_unknown_error : 0; }

/// NVML sees every card, whatever CUDA does, and knows no MIG slice by such a name.
int find_nvml_device(const char* uuid, GpuModel** device) {
  const ApiCall call("nvmlDeviceGetHandleByUUID");
  if (call.is_refused()) return nvml_unknown_error;
  for (GpuModel& gpu : state().machine.gpus) {
    char name[48];
    std::snprintf(name, sizeof name, "GPU-%02x112233-4455-6677-8899-aabbccddeeff", gpu.card_uuid);
    *device = &gpu;
    if (std::strcmp(name, uuid) == 0) return 0;
  }
  return nvml_not_found;
}

int get_p2p_status(const GpuModel* from, const GpuModel* to, int capability, int* status) {
  constexpr int first_nvlink_capability = 2;
  constexpr int not_supported = 5;
  const ApiCall call("nvmlDeviceGetP2PStatus");
  if (call.is_refused()) return nvml_unknown_error;
  const Machine& machine = state().machine;
  const Link& link = machine.links[from - machine.gpus.data()][to - machine.gpus.data()];
  const bool has = capability < first_nvlink_capability ? link.peer_access : link.native_atomics;
  *status = has ? 0 : not_supported;
  return 0;
}

struct Symbol {
  template <class Function>
  Symbol(const char* name, Function* function, int since = 0)
      : name(name), address(reinterpret_cast<void*>(function)), since(since) {}

  std::string_view name;
  void* address;
  /// The first version of the driver that has it.
  int since;
};

// cuda.h's macros turn a function's name into that of its current version.
#define FAKE_QUOTE(text) #text
#define FAKE_SYMBOL(function) FAKE_QUOTE(function), &(function)

std::vector<Symbol> driver_symbols {
  {"cuDeviceGetUuid", &get_uuid<&GpuModel::card_uuid>},
      {"cuDeviceGetUuid_v2", &get_uuid<&GpuModel::uuid>, 11040}, {FAKE_SYMBOL(cuCtxGetCurrent)},
      {FAKE_SYMBOL(cuCtxSetCurrent)}, {FAKE_SYMBOL(cuDeviceGet)},
      {FAKE_SYMBOL(cuDeviceGetAttribute)}, {FAKE_SYMBOL(cuDevicePrimaryCtxRetain)},
      {FAKE_SYMBOL(cuEventDestroy)}, {FAKE_SYMBOL(cuGetErrorString)}, {FAKE_SYMBOL(cuInit)},
      {FAKE_SYMBOL(cuIpcCloseMemHandle)}, {FAKE_SYMBOL(cuIpcGetMemHandle)},
      {FAKE_SYMBOL(cuIpcOpenMemHandle)}, {FAKE_SYMBOL(cuMemAddressFree)},
      {FAKE_SYMBOL(cuMemAddressReserve)}, {FAKE_SYMBOL(cuMemCreate)},
      {FAKE_SYMBOL(cuMemExportToShareableHandle)}, {FAKE_SYMBOL(cuMemImportFromShareableHandle)},
      {FAKE_SYMBOL(cuMemMap)}, {FAKE_SYMBOL(cuMemRelease)}, {FAKE_SYMBOL(cuMemSetAccess)},
      {FAKE_SYMBOL(cuMemUnmap)}, {FAKE_SYMBOL(cuMemsetD32Async)},
#if CUDA_VERSION >= 12020
      {FAKE_SYMBOL(cuMulticastAddDevice), 12010}, {FAKE_SYMBOL(cuMulticastBindAddr), 12010},
      {FAKE_SYMBOL(cuMulticastCreate), 12010}, {FAKE_SYMBOL(cuMulticastUnbind), 12010},
#endif
      {FAKE_SYMBOL(cuPointerGetAttributes)}, {FAKE_SYMBOL(cuStreamWaitValue32), 11070}, {
    FAKE_SYMBOL(cuThreadExchangeStreamCaptureMode)
  }
};

std::vector<Symbol> nvml_symbols{{"nvmlInit_v2", &start_nvml},
                                 {"nvmlDeviceGetHandleByUUID", &find_nvml_device},
                                 {"nvmlDeviceGetP2PStatus", &get_p2p_status}};

/// By the address of the host's stub.
std::map<const void*, std::string>& kernel_names() {
  static auto* const names = new std::map<const void*, std::string>;
  return *names;
}

/// Loading is lazy, and waits for the whole GPU.
const std::string& load_kernel(ApiCall& call, const void* kernel) {
  call.require(kernel_names().contains(kernel), "that is not a kernel");
  std::set<const void*>& loaded = state().contexts[call.gpu()].loaded_kernels;
  if (!loaded.contains(kernel)) call.synchronize(call.gpu());
  loaded.insert(kernel);
  return kernel_names().at(kernel);
}

}  // namespace
}  // namespace allfold::fake

using namespace allfold::fake;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker and nvcc choose these names.
extern "C" {

void* __real_dlopen(const char* file, int mode);
void* __real_dlsym(void* library, const char* name);

void* __wrap_dlopen(const char* file, int mode) {
  const std::string_view name = file != nullptr ? file : "";
  if (name == "libcuda.so.1") return &driver_symbols;
  if (name == "libnvidia-ml.so.1") return state().machine.has_nvml ? &nvml_symbols : nullptr;
  return __real_dlopen(file, mode);
}

void* __wrap_dlsym(void* library, const char* name) {
  if (library != &driver_symbols && library != &nvml_symbols) return __real_dlsym(library, name);
  for (const Symbol& symbol : *static_cast<std::vector<Symbol>*>(library)) {
    if (symbol.name == name)
      return symbol.since <= state().machine.driver_version ? symbol.address : nullptr;
  }
  report_misuse(allfold::concat("the fake lacks ", name));
}

void __cudaRegisterFunction(void** /*module*/, const char* stub, char* /*function*/,
                            const char* mangled, ...) {
  char* name = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  const std::string_view whole = name;
  const std::size_t start = whole.find("gpu::") + std::strlen("gpu::");
  // That leaves the name and its template arguments.
  kernel_names()[stub] = whole.substr(start, whole.rfind('(') - start);
  std::free(name);
}

void** __cudaRegisterFatBinary(void* /*binary*/) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void** /*module*/) {}
void __cudaUnregisterFatBinary(void** /*module*/) {}

// Only the stubs call these, and the library launches no kernel through its stub.
void __cudaPopCallConfiguration() { report_misuse("the fake lacks launches with <<<>>>"); }
void __cudaGetKernel() { __cudaPopCallConfiguration(); }
void __cudaLaunchKernel() { __cudaPopCallConfiguration(); }
}
// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorUnknown;
  load_kernel(call, kernel);
  *attributes = {};
  attributes->ptxVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                             std::size_t /*shared_bytes*/, cudaStream_t stream) {
  ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorUnknown;
  const std::string& name = load_kernel(call, kernel);
  call.require(blocks.x * blocks.y > 0 && threads.x > 0, "the grid is empty");
  enqueue(call, stream, name, prepare_kernel(name, call.gpu(), blocks, threads, arguments));
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

// The machine, its contexts, and what every call checks.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <thread>

#include "fake_cuda/state.hpp"

namespace allfold::fake {
namespace {

thread_local int current_gpu = host;
thread_local int calls_until_refusal = 0;
thread_local const char* refused_function = "";

CUcontext context_of(int gpu) { return reinterpret_cast<CUcontext>(&state().contexts[gpu]); }

/// An exported descriptor keeps its GPU memory, as a handle does.
int count_memory_files() {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed_meanwhile;
    if (read_symlink(entry, closed_meanwhile).string().starts_with("/memfd:fake-gpu")) ++count;
  }
  return count;
}

std::string describe_leaks() {
  const std::lock_guard lock(state().mutex);
  std::map<std::string, int> live = state().live;
  // The library keeps a stream for each GPU, and a pool of pinned buffers that have an event each.
  live["stream"] -= state().calls["cuDevicePrimaryCtxRetain"];
  live["event"] -= std::exchange(live["mapped pinned allocation"], 0);
  live["exported descriptor"] = count_memory_files() - live["physical allocation"];
  std::string text;
  for (const auto& [kind, count] : live) {
    if (count > 0) text += concat(text.empty() ? "" : ", ", count, " × ", kind);
  }
  return text;
}

}  // namespace

Machine Machine::of(int gpus, Link link) {
  Machine machine;
  for (int id = 1; id <= gpus; ++id) machine.gpus.push_back({id, id});
  machine.links.assign(gpus, std::vector<Link>(gpus, link));
  return machine;
}

State& state() {
  // It is never destroyed, since the library's threads outlive `main`.
  static auto* const instance = new State;
  return *instance;
}

void install(const Machine& machine, int process) {
  if (!state().calls.empty()) report_misuse("the machine was installed after a CUDA call");
  state().machine = machine;
  state().visible.clear();
  for (int gpu = 0; gpu < std::ssize(machine.gpus); ++gpu) {
    if (!machine.one_gpu_per_process || gpu == process) state().visible.push_back(gpu);
  }
}

void refuse_call(int nth) {
  calls_until_refusal = nth;
  if (nth != 0) refused_function = "";
}

std::string refused_call() { return refused_function; }

int calls_of(const std::string& function) {
  const std::lock_guard lock(state().mutex);
  return state().calls[function];
}

void repair_links() {
  const std::lock_guard lock(state().mutex);
  for (std::vector<Link>& row : state().machine.links) {
    for (Link& link : row) link.fault = LinkFault::none;
  }
}

void check_for_leaks() {
  const int most_attempts = state().machine.stall_limit_milliseconds;
  for (int attempt = 0; !describe_leaks().empty(); ++attempt) {
    if (attempt == most_attempts) report_misuse("leaked " + describe_leaks());
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
}

void report_misuse(const std::string& reason) {
  std::fprintf(stderr, "fake CUDA: %s\n", reason.c_str());
  std::fflush(nullptr);
  _exit(misuse_exit_code);
}

int gpu_at(int ordinal) {
  return ordinal >= 0 && ordinal < std::ssize(state().visible) ? state().visible[ordinal] : host;
}

int ordinal_of(int gpu) {
  const auto found = std::ranges::find(state().visible, gpu);
  return found == state().visible.end() ? -1 : static_cast<int>(found - state().visible.begin());
}

bool can_access(int gpu, int owner) {
  return owner == host || owner == gpu || state().machine.links[gpu][owner].peer_access;
}

ApiCall::ApiCall(const char* name) : name_(name), lock_(state().mutex) { ++state().calls[name]; }

bool ApiCall::is_refused() const {
  if (calls_until_refusal == 0 || --calls_until_refusal != 0) return false;
  refused_function = name_;
  return true;
}

int ApiCall::gpu() const {
  if (current_gpu == host) require(false, "the thread has no context");
  return current_gpu;
}

void ApiCall::require_context(int owner, const char* object) const {
  if (gpu() == owner) return;
  require(false, concat("wrong context: GPU ", gpu(), " is current, but the ", object,
                        " is on GPU ", owner));
}

void ApiCall::require_no_capture() const {
  require(!capture_forbids_unsafe_calls(), "this call would invalidate a capture");
}

void ApiCall::require(bool condition, const std::string& complaint) const {
  if (!condition) report_misuse(concat(name_, ": ", complaint));
}

void ApiCall::linger() {
  lock_.unlock();
  std::this_thread::sleep_for(std::chrono::milliseconds{1});
  lock_.lock();
}

void ApiCall::block_until(const std::function<bool()>& condition) {
  if (condition()) return;
  const auto entry = state().blocked.insert(name_);
  state().work_finished.wait(lock_, condition);
  state().blocked.erase(entry);
}

void ApiCall::synchronize(int gpu) {
  const std::span all{state().contexts};
  const std::span<Context> contexts = gpu == host ? all : all.subspan(gpu, 1);
  for (Context& context : contexts) ++context.synchronizers;
  block_until([&] { return std::ranges::none_of(contexts, &Context::unfinished_work); });
  for (Context& context : contexts) --context.synchronizers;
  state().work_finished.notify_all();
}

}  // namespace allfold::fake

using namespace allfold::fake;

const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaSuccess ? "cudaSuccess" : cudaGetErrorString(error);
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInsufficientDriver: return "CUDA driver version is insufficient";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNotReady: return "device not ready";
    case cudaErrorUnknown: return "refused by the test";
    default: return "invalid argument";
  }
}

// The driver and the runtime give these errors the same numbers.
CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

cudaError_t cudaDriverGetVersion(int* version) {
  const ApiCall call(__func__);
  *version = state().machine.driver_version;
  return call.is_refused() ? cudaErrorUnknown : cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorUnknown;
  if (state().machine.driver_version < 12000) return cudaErrorInsufficientDriver;
  *count = static_cast<int>(state().visible.size());
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  const ApiCall call(__func__);
  *ordinal = std::max(ordinal_of(current_gpu), 0);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  const ApiCall call(__func__);
  if (gpu_at(ordinal) == host) return cudaErrorInvalidDevice;
  current_gpu = gpu_at(ordinal);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  const ApiCall call(__func__);
  if (gpu_at(ordinal) == host) return cudaErrorInvalidDevice;
  *properties = {};
  std::strcpy(properties->name, "Fake GPU");
  properties->major = 9;
  properties->multiProcessorCount = state().machine.multiprocessors;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int ordinal, int peer) {
  const ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorUnknown;
  if (gpu_at(ordinal) == host || gpu_at(peer) == host) return cudaErrorInvalidDevice;
  *can = ordinal != peer && can_access(gpu_at(ordinal), gpu_at(peer)) ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr name, int ordinal, int peer) {
  const ApiCall call(__func__);
  call.require(name == cudaDevP2PAttrNativeAtomicSupported, "the fake lacks this attribute");
  if (call.is_refused()) return cudaErrorUnknown;
  if (gpu_at(ordinal) == host || gpu_at(peer) == host || ordinal == peer)
    return cudaErrorInvalidDevice;
  *value = state().machine.links[gpu_at(ordinal)][gpu_at(peer)].native_atomics ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  const ApiCall call(__func__);
  if (gpu_at(peer) == host || !can_access(call.gpu(), gpu_at(peer))) return cudaErrorInvalidDevice;
  state().contexts[call.gpu()].enabled_peers.insert(gpu_at(peer));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  ApiCall call(__func__);
  call.require_no_capture();
  if (call.is_refused()) return cudaErrorUnknown;
  call.synchronize(call.gpu());
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  const ApiCall call(__func__);
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  *device = ordinal;
  return gpu_at(ordinal) == host ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  // Older headers lack these two.
  constexpr int multicast_supported = 132;
  constexpr int mps_enabled = 133;
  const ApiCall call(__func__);
  const Machine& machine = state().machine;
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  if (gpu_at(device) == host) return CUDA_ERROR_INVALID_DEVICE;
  const int number = name;
  if (number >= multicast_supported && machine.driver_version < 12030)
    return CUDA_ERROR_INVALID_VALUE;
  switch (number) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = machine.multiprocessors; break;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      *value = machine.has_virtual_memory ? 1 : 0;
      break;
    case multicast_supported: *value = machine.has_multicast ? 1 : 0; break;
    case mps_enabled: *value = machine.under_mps ? 1 : 0; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const ApiCall call(__func__);
  if (call.is_refused()) return CUDA_ERROR_OUT_OF_MEMORY;
  if (gpu_at(device) == host) return CUDA_ERROR_INVALID_DEVICE;
  *context = context_of(gpu_at(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_gpu == host ? nullptr : context_of(current_gpu);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  const auto* chosen = reinterpret_cast<const Context*>(context);
  current_gpu = chosen == nullptr ? host : static_cast<int>(chosen - state().contexts);
  return CUDA_SUCCESS;
}

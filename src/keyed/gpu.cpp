#include "keyed/gpu.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "allfold/error.hpp"
#include "allfold/memory.hpp"
#include "util/clock.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::keyed {
namespace {

void require(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  throw Error(result == cudaErrorMemoryAllocation ? ErrorKind::resource : ErrorKind::cuda,
              concat("could not ", action, ": ", cudaGetErrorString(result)));
}

void select(int gpu) {
  const cudaError_t result = cudaSetDevice(gpu);
  // If there is no such GPU, that says so in the library's own words.
  if (result != cudaSuccess) static_cast<void>(allocate(0, Device::cuda(gpu)));
  require(result, "select the GPU");
}

/// Null if there is no driver.
template <class Function>
Function* from_driver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return driver == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(driver, name));
}

/// Puts back a caller's context, and meanwhile keeps its thread from disturbing a graph's capture.
/// Going back with `cudaSetDevice` would make a context on a GPU that the caller never used.
class CallerContextGuard {
 public:
  CallerContextGuard() {
    static auto* const get = from_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    if (get != nullptr) get(&context_);
  }
  CallerContextGuard(const CallerContextGuard&) = delete;
  CallerContextGuard& operator=(const CallerContextGuard&) = delete;
  ~CallerContextGuard() {
    if (entered_) cudaThreadExchangeStreamCaptureMode(&mode_);
    static auto* const set = from_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    if (set != nullptr) set(context_);
  }

  void enter(int gpu) {
    select(gpu);
    entered_ = cudaThreadExchangeStreamCaptureMode(&mode_) == cudaSuccess;
  }

 private:
  CUcontext context_ = nullptr;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  bool entered_ = false;
};

/// By GPU.
using SpareEvents = Guarded<std::map<int, std::vector<void*>>>;

/// Never destroyed: a manager may outlive any static.
SpareEvents& spare_events() {
  static auto* spare = new SpareEvents;
  return *spare;
}

Event take_event(int gpu) {
  {
    const std::lock_guard lock(spare_events().mutex);
    std::vector<void*>& spare = spare_events().value[gpu];
    if (!spare.empty()) {
      Event event{spare.back(), {gpu}};
      spare.pop_back();
      return event;
    }
  }
  cudaEvent_t event = nullptr;
  require(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event, {gpu}};
}

cudaStream_t as_stream(void* handle) { return static_cast<cudaStream_t>(handle); }
cudaEvent_t as_event(void* handle) { return static_cast<cudaEvent_t>(handle); }

}  // namespace

void RecycleEvent::operator()(void* event) const noexcept {
  try {
    const std::lock_guard lock(spare_events().mutex);
    spare_events().value[gpu].push_back(event);
  } catch (const std::exception&) {
    cudaEventDestroy(as_event(event));
  }
}

StreamMark mark_end_of(Stream stream, Device device) {
  CallerContextGuard guard;
  guard.enter(device.index());
  cudaStream_t handle = as_stream(stream.handle);
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  require(cudaStreamIsCapturing(handle, &capture), "use the stream");
  if (capture != cudaStreamCaptureStatusNone)
    throw UsageError("the stream is being captured, and a graph cannot hold a keyed collective");
  // Asking whether the stream is idle would take as long as this does.
  static std::atomic<unsigned long long> marks{0};
  StreamMark mark{.event = take_event(device.index()), .serial = ++marks};
  require(cudaStreamGetId(handle, &mark.stream_id), "use the stream");
  require(cudaEventRecord(as_event(mark.event.get()), handle), "record an event on the stream");
  return mark;
}

GpuQueue::GpuQueue(Device device) : gpu_(device.index()) {
  select(gpu_);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  // Left to its first launch, loading could wait behind a kernel that waits for that launch.
  cudaFuncAttributes attributes{};
  require(cudaFuncGetAttributes(&attributes, copy_list_kernel()), "load the manager's kernel");
  cudaStream_t stream = nullptr;
  require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  stream_ = stream;
  cudaEvent_t event = nullptr;
  const cudaError_t result =
      cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync);
  drained_ = event;
  if (result != cudaSuccess) cudaStreamDestroy(stream);
  require(result, "create an event");
}

GpuQueue::~GpuQueue() {
  cudaEventDestroy(as_event(drained_));
  cudaStreamDestroy(as_stream(stream_));
}

void GpuQueue::follow(std::span<const StreamMark*> marks) {
  std::ranges::sort(marks, {}, [](const StreamMark* mark) {
    return std::pair{mark->stream_id, mark->serial};
  });
  for (std::size_t i = 0; i < marks.size(); ++i) {
    if (i + 1 < marks.size() && marks[i + 1]->stream_id == marks[i]->stream_id) continue;
    require(cudaStreamWaitEvent(as_stream(stream_), as_event(marks[i]->event.get()), 0),
            "wait for a participant's stream");
  }
}

void GpuQueue::copy(std::span<const CopyRange> copies) {
  if (!copies.empty()) select(gpu_);
  CopyList list{};
  void* arguments[] = {&list};
  while (!copies.empty()) {
    const std::size_t count = std::min(copies.size(), CopyList::capacity);
    std::copy_n(copies.begin(), count, list.copies);
    require(cudaLaunchKernel(copy_list_kernel(), dim3(count), dim3(threads_per_copy), arguments, 0,
                             as_stream(stream_)),
            "launch a kernel");
    copies = copies.subspan(count);
  }
}

void GpuQueue::wait() {
  select(gpu_);
  cudaEvent_t event = as_event(drained_);
  require(cudaEventRecord(event, as_stream(stream_)), "record an event on the stream");
  // Being woken takes longer than most batches do.
  const Clock::time_point spin_until = Clock::now() + std::chrono::microseconds{300};
  cudaError_t state = cudaErrorNotReady;
  while (state == cudaErrorNotReady && Clock::now() < spin_until) {
    // Each query takes a lock that the threads which submit need too.
    for (const auto next = Clock::now() + std::chrono::microseconds{3}; Clock::now() < next;) {
    }
    state = cudaEventQuery(event);
  }
  if (state == cudaErrorNotReady) state = cudaEventSynchronize(event);
  require(state, "finish the work on the GPU");
}

}  // namespace allfold::keyed

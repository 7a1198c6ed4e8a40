// Streams and events. No stream waits for the default one, so all must be made non-blocking.
#include <atomic>

#include "fake_cuda/work.hpp"

namespace allfold::fake {
namespace {

struct StreamsAndEvents {
  /// None is ever erased, so that a stale handle is recognised.
  std::list<Stream> streams;
  std::map<cudaEvent_t, std::shared_ptr<Event>> events;
  Stream default_streams[most_gpus];
  int longest_queue = 0;
};

StreamsAndEvents& objects() {
  static auto* const instance = new StreamsAndEvents;
  return *instance;
}

Stream& any_stream_of(const ApiCall& call, cudaStream_t handle) {
  if (handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
    Stream& stream = objects().default_streams[call.gpu()];
    stream.gpu = call.gpu();
    stream.id = stream.gpu;
    return stream;
  }
  Stream& stream = *reinterpret_cast<Stream*>(handle);
  call.require(stream.counted.has_value(), "the stream has been destroyed");
  return stream;
}

/// How many times a thread polls depends on timing, so only the first that succeeds can be
/// refused.
cudaError_t query(const ApiCall& call, const std::shared_ptr<Work>& work) {
  call.require_no_capture();
  if (work && !work->is_finished) return cudaErrorNotReady;
  const bool is_first = work && !std::exchange(work->was_seen_finished, true);
  return is_first && call.is_refused() ? cudaErrorUnknown : cudaSuccess;
}

}  // namespace

Stream& stream_of(const ApiCall& call, cudaStream_t handle) {
  Stream& stream = any_stream_of(call, handle);
  call.require_context(stream.gpu, "stream");
  return stream;
}

std::shared_ptr<Event> event_of(const ApiCall& call, cudaEvent_t handle) {
  const auto found = objects().events.find(handle);
  call.require(found != objects().events.end(), "the event has been destroyed");
  return found->second;
}

void await_room(ApiCall& call, const Stream& stream) {
  call.block_until([&] {
    return *stream.queue < state().machine.queue_entries &&
           state().contexts[stream.gpu].synchronizers == 0;
  });
}

std::shared_ptr<Work> enqueue(ApiCall& call, cudaStream_t handle, std::string name, Step step) {
  Stream& stream = stream_of(call, handle);
  if (stream.capture.graph) {
    capture(stream, {.name = std::move(name), .step = std::move(step)});
    return nullptr;
  }
  await_room(call, stream);
  objects().longest_queue = std::max(objects().longest_queue, ++*stream.queue);
  stream.last =
      schedule({stream.gpu, std::move(name), std::move(step), stream.queue}, {stream.last});
  return stream.last;
}

int longest_queue() {
  const std::lock_guard lock(state().mutex);
  return objects().longest_queue;
}

}  // namespace allfold::fake

using namespace allfold::fake;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  const ApiCall call(__func__);
  call.require(flags == cudaStreamNonBlocking, "the fake has only non-blocking streams");
  if (call.is_refused()) return cudaErrorMemoryAllocation;
  Stream& stream = objects().streams.emplace_back();
  stream.gpu = call.gpu();
  stream.id = most_gpus + objects().streams.size();
  stream.counted.emplace("stream");
  *handle = reinterpret_cast<cudaStream_t>(&stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  const ApiCall call(__func__);
  any_stream_of(call, handle).counted.reset();
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t handle, unsigned long long* id) {
  const ApiCall call(__func__);
  const Stream& stream = stream_of(call, handle);
  call.require(!stream.capture.graph, "this call would invalidate the stream's capture");
  *id = stream.id;
  return call.is_refused() ? cudaErrorUnknown : cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  const ApiCall call(__func__);
  return query(call, stream_of(call, handle).last);
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  ApiCall call(__func__);
  const Stream& stream = stream_of(call, handle);
  call.require(!stream.capture.graph, "this call would invalidate the stream's capture");
  call.require_no_capture();
  // A real failure here is one of the work, which is then over.
  await(call, stream.last);
  return call.is_refused() ? cudaErrorUnknown : cudaSuccess;
}

CUresult cuStreamWaitValue32(CUstream handle, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  constexpr const char* name = "a stream's wait for a word";
  ApiCall call(__func__);
  call.require(flags == CU_STREAM_WAIT_VALUE_EQ, "the fake waits only for equality");
  if (call.is_refused()) return CUDA_ERROR_UNKNOWN;
  auto* word = reinterpret_cast<cuuint32_t*>(address);
  enqueue(call, handle, name, [=, gpu = call.gpu()] {
    AddressSpace(gpu, name).check(word, sizeof *word);
    return std::atomic_ref{*word}.load() == value;
  });
  return CUDA_SUCCESS;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  static std::uintptr_t created = 0;
  const ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorMemoryAllocation;
  *handle = reinterpret_cast<cudaEvent_t>(++created);
  Event& event = *(objects().events[*handle] = std::make_shared<Event>());
  event.gpu = call.gpu();
  event.has_timing = (flags & cudaEventDisableTiming) == 0;
  event.counted.emplace("event");
  return cudaSuccess;
}

CUresult cuEventDestroy(CUevent handle) {
  const ApiCall call(__func__);
  const std::shared_ptr<Event> event = event_of(call, handle);
  event->counted.reset();
  event->captured = {};
  objects().events.erase(handle);
  return CUDA_SUCCESS;
}

cudaError_t cudaEventRecord(cudaEvent_t event_handle, cudaStream_t handle) {
  const ApiCall call(__func__);
  Stream& stream = stream_of(call, handle);
  Event& event = *event_of(call, event_handle);
  call.require_context(event.gpu, "event");
  if (call.is_refused()) return cudaErrorUnknown;
  event.captured = stream.capture;
  if (stream.capture.graph) return cudaSuccess;
  if (event.has_timing) stream.last = schedule({stream.gpu, {}, {}}, {stream.last});
  event.work = stream.last;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  const ApiCall call(__func__);
  const Event& event = *event_of(call, handle);
  call.require_context(event.gpu, "event");
  call.require(!event.captured.graph, "the event was last recorded in a capture");
  return query(call, event.work);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const ApiCall call(__func__);
  const auto time_of = [&](cudaEvent_t handle) {
    const Event& event = *event_of(call, handle);
    call.require_context(event.gpu, "event");
    call.require(event.has_timing && event.work && event.work->is_finished,
                 "an event has no timing, or has not been reached");
    return event.work->finished_at;
  };
  *milliseconds = static_cast<float>(time_of(end) - time_of(start));
  return call.is_refused() ? cudaErrorUnknown : cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned flags) {
  const ApiCall call(__func__);
  Stream& stream = stream_of(call, handle);
  const std::shared_ptr<Event> event = event_of(call, event_handle);
  CapturePoint& own = stream.capture;
  const CapturePoint& recorded = event->captured;
  if (call.is_refused()) return cudaErrorUnknown;
  if (flags == cudaEventWaitExternal) {
    call.require(own.graph != nullptr, "an external wait needs a capture");
    capture(stream, {.awaited = event});
  } else if (recorded.graph) {
    call.require(!recorded.graph->streams.empty(), "the event's capture has ended");
    call.require(!own.graph || own.graph == recorded.graph, "that would merge two captures");
    if (!own.graph) recorded.graph->streams.push_back(&stream);
    own.graph = recorded.graph;
    for (cudaGraphNode_t node : recorded.nodes) {
      if (std::ranges::count(own.nodes, node) == 0) own.nodes.push_back(node);
    }
  } else {
    call.require(!own.graph, "a capture cannot wait for work outside it");
    stream.last = schedule({stream.gpu, {}, {}}, {stream.last, event->work});
  }
  return cudaSuccess;
}

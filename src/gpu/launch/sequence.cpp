#include "gpu/launch/sequence.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "gpu/memory/deferred_free.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

/// Nothing tells when a capture is over, so this many are taken to be under way.
constexpr std::size_t most_open_captures = 16;
constexpr const char* ordering_graph = "order the graph with the communicator's other calls";

struct LiveSequences {
  std::mutex mutex;
  std::set<const Sequence*> all;
};

template <class Test>
bool holds_for_every_sequence(const Test& test) {
  auto& live = per_process<LiveSequences>();
  const std::lock_guard lock(live.mutex);
  return std::ranges::all_of(live.all, test);
}

/// A capture's graph so far, and the nodes that the stream's next one would come after.
struct Frontier {
  cudaGraph_t graph = nullptr;
  std::vector<cudaGraphNode_t> nodes;
};

Frontier frontier_of(cudaStream_t stream) {
  Frontier frontier;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaGraphNode_t* nodes = nullptr;
  std::size_t count = 0;
#if CUDART_VERSION >= 13000
  const cudaGraphEdgeData* edges = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &frontier.graph, &nodes, &edges, &count),
        ordering_graph);
#else
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &frontier.graph, &nodes, &count),
        ordering_graph);
#endif
  frontier.nodes.assign(nodes, nodes + count);
  return frontier;
}

/// `change` adds or removes edges.
template <class Change>
cudaError_t change_edge(Change change, cudaGraph_t graph, cudaGraphNode_t from,
                        cudaGraphNode_t to) {
#if CUDART_VERSION >= 13000
  return change(graph, &from, &to, nullptr, 1);
#else
  return change(graph, &from, &to, 1);
#endif
}

}  // namespace

std::uint64_t capture_of(cudaStream_t stream) {
  if (stream == nullptr || stream == cudaStreamLegacy) return 0;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "use the stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

Event::Event(unsigned flags) : event_(nullptr, driver().destroy_event) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  event_.reset(event);
}

void Event::record(cudaStream_t stream) const {
  check(cudaEventRecord(get(), stream), "record an event on the stream");
}

void Event::block(cudaStream_t stream) const {
  check(cudaStreamWaitEvent(stream, get(), 0), "order the stream after an event");
}

Sequence::Sequence(const GpuDevice& gpu, std::byte* upload, GraphPolicy graphs, Sequence* shared)
    : gpu_(gpu), upload_(upload), graphs_(graphs), shared_(shared) {
  auto& live = per_process<LiveSequences>();
  const std::lock_guard lock(live.mutex);
  live.all.insert(this);
}

Sequence::~Sequence() {
  auto& live = per_process<LiveSequences>();
  const std::lock_guard lock(live.mutex);
  live.all.erase(this);
}

bool Sequence::all_have_finished() { return holds_for_every_sequence(&Sequence::has_finished); }

bool Sequence::all_are_idle() {
  return holds_for_every_sequence([](const Sequence* sequence) {
    const bool replays_are_safe =
        sequence->graphs_.is_ordered && !sequence->graphs_.needs_other_threads;
    return (!sequence->ever_captured() || replays_are_safe) && sequence->has_finished();
  });
}

cudaError_t Sequence::query() const {
  const OnGpu on(gpu_);
  const RelaxedCapture relaxed;
  return cudaEventQuery(last_.get());
}

bool Sequence::idle() const {
  const cudaError_t result = query();
  if (result == cudaErrorNotReady) return false;
  check(result, "finish the calls on the GPU");
  return true;
}

bool Sequence::must_follow_shared() {
  if (shared_ == nullptr || !shared_->is_closed()) return false;
  if (shared_->has_finished()) shared_ = nullptr;
  return shared_ != nullptr;
}

void Sequence::enter(cudaStream_t stream, std::uint64_t stream_id) {
  if (must_follow_shared()) shared_->last_.block(stream);
  if (ever_captured_ || stream_id != stream_) last_.block(stream);
}

const Event& Sequence::leave(cudaStream_t stream, std::uint64_t stream_id) {
  last_.record(stream);
  stream_ = stream_id;
  return last_;
}

bool Sequence::enter_capture(cudaStream_t stream, std::uint64_t capture) {
  const auto known = std::ranges::find(captures_, capture, &Captured::id);
  if (known != captures_.end()) {
    captures_.splice(captures_.begin(), captures_, known);
    known->last.block(stream);
    return false;
  }
  if (captures_.size() == most_open_captures) captures_.pop_back();
  captures_.push_front({capture});
  ever_captured_ = true;
  if (!graphs_.is_ordered) return false;
  const auto follow = [&](const Event& event) {
    check(cudaStreamWaitEvent(stream, event.get(), cudaEventWaitExternal), ordering_graph);
  };
  // A replay that waited for the launches of other ranks could be the one that they wait for.
  if (shared_ != nullptr) shared_->is_closed_ = true;
  if (must_follow_shared()) follow(shared_->last_);
  follow(last_);
  return true;
}

const Event& Sequence::leave_capture(cudaStream_t stream) {
  Captured& captured = captures_.front();
  captured.last.record(stream);
  if (!graphs_.is_ordered) return captured.last;
  // One node hangs off the latest launch. A node between launches would keep them from overlapping.
  Frontier frontier = frontier_of(stream);
  if (captured.record == nullptr) {
    check(cudaGraphAddEventRecordNode(&captured.record, frontier.graph, nullptr, 0, last_.get()),
          ordering_graph);
  }
  // A graph that allocates memory refuses this, and an edge that stays does no harm.
  for (cudaGraphNode_t node : captured.recorded_after) {
    if (std::ranges::count(frontier.nodes, node) == 0)
      change_edge(cudaGraphRemoveDependencies, frontier.graph, node, captured.record);
  }
  for (cudaGraphNode_t node : frontier.nodes) {
    if (std::ranges::count(captured.recorded_after, node) == 0)
      check(change_edge(cudaGraphAddDependencies, frontier.graph, node, captured.record),
            ordering_graph);
  }
  captured.recorded_after = std::move(frontier.nodes);
  return captured.last;
}

void Sequence::keep_in_graph(cudaStream_t stream, const std::shared_ptr<const void>& object) {
  using Kept = std::pair<const GpuDevice*, std::shared_ptr<const void>>;
  constexpr const char* action = "attach memory to the graph";
  if (!captures_.front().kept.insert(object.get()).second) return;
  cudaGraph_t graph = frontier_of(stream).graph;
  auto kept = std::make_unique<Kept>(&gpu_, object);
  // It runs on a thread of CUDA's, which may not call CUDA.
  const auto destroy = [](void* held) {
    const std::unique_ptr<Kept> owned(static_cast<Kept*>(held));
    drop_later(*owned->first, std::move(owned->second));
  };
  cudaUserObject_t handle = nullptr;
  check(cudaUserObjectCreate(&handle, kept.get(), destroy, 1, cudaUserObjectNoDestructorSync),
        action);
  static_cast<void>(kept.release());
  const cudaError_t result = cudaGraphRetainUserObject(graph, handle, 1, cudaGraphUserObjectMove);
  if (result != cudaSuccess) cudaUserObjectRelease(handle, 1);
  check(result, action);
}

}  // namespace allfold::gpu

// Stream capture, and the replay of graphs.
#include "fake_cuda/work.hpp"

namespace allfold::fake {
namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/// What a `cudaGraph_t` or a `cudaGraphExec_t` points to.
struct GraphHandle {
  std::shared_ptr<Graph> graph;
  /// The user objects live as long as a handle or a replay has them.
  std::vector<std::shared_ptr<void>> user_objects{};
  /// Replays of one executable graph never overlap.
  std::shared_ptr<Work> latest_replay{};
  Counted counted{"graph"};
};

/// Those that are being captured.
std::map<const Graph*, GraphHandle*>& open_captures() {
  static auto* const all = new std::map<const Graph*, GraphHandle*>;
  return *all;
}

GraphHandle& handle_at(void* handle) { return *static_cast<GraphHandle*>(handle); }
GraphNode& node_at(cudaGraphNode_t handle) { return *reinterpret_cast<GraphNode*>(handle); }

cudaGraphNode_t add_node(Graph& graph, GraphNode node) {
  return reinterpret_cast<cudaGraphNode_t>(&graph.nodes.emplace_back(std::move(node)));
}

void collect_ancestors(const std::vector<cudaGraphNode_t>& nodes, std::set<cudaGraphNode_t>& all) {
  for (cudaGraphNode_t node : nodes) {
    if (all.insert(node).second) collect_ancestors(node_at(node).after, all);
  }
}

/// One launch of a graph.
struct Replay {
  std::shared_ptr<Work> start_node(const GraphNode& node) {
    if (const auto found = started.find(&node); found != started.end()) return found->second;
    WorkList after = before;
    for (cudaGraphNode_t earlier : node.after) after.push_back(start_node(node_at(earlier)));
    for (const std::shared_ptr<Event>& event : {node.awaited, node.recorded})
      call.require(!event || event->counted, "an event of the graph has been destroyed");
    if (node.awaited) after.push_back(node.awaited->work);
    const std::shared_ptr<Work> work = schedule({node.gpu, node.name, node.step}, after);
    if (node.recorded) {
      node.recorded->work = work;
      node.recorded->captured = {};
    }
    return started[&node] = work;
  }

  const ApiCall& call;
  WorkList before;
  std::map<const GraphNode*, std::shared_ptr<Work>> started{};
};

}  // namespace

void capture(Stream& stream, GraphNode node) {
  node.gpu = stream.gpu;
  node.after = stream.capture.nodes;
  stream.capture.nodes = {add_node(*stream.capture.graph, std::move(node))};
}

bool capture_forbids_unsafe_calls() {
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  return std::ranges::any_of(open_captures(), [](const auto& entry) {
    const Graph& graph = *entry.first;
    if (graph.thread == std::this_thread::get_id())
      return graph.mode != cudaStreamCaptureModeRelaxed;
    return graph.mode == cudaStreamCaptureModeGlobal &&
           capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

}  // namespace allfold::fake

using namespace allfold::fake;

// CUDA 13 gives these functions one more parameter.
#if CUDART_VERSION >= 13000
#define FAKE_EDGE_DATA(type) type,
#else
#define FAKE_EDGE_DATA(type)
#endif

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long captures = 0;
  const ApiCall call(__func__);
  Stream& stream = stream_of(call, handle);
  call.require(handle != nullptr && !stream.capture.graph, "this stream cannot begin a capture");
  const auto graph = std::make_shared<Graph>();
  graph->id = ++captures;
  graph->streams = {&stream};
  graph->mode = mode;
  stream.capture.graph = graph;
  open_captures()[graph.get()] = new GraphHandle{graph};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* result) {
  const ApiCall call(__func__);
  const Stream& origin = stream_of(call, handle);
  const std::shared_ptr<Graph> graph = origin.capture.graph;
  call.require(graph && graph->streams.front() == &origin, "this stream began no capture");
  std::set<cudaGraphNode_t> joined;
  collect_ancestors(origin.capture.nodes, joined);
  for (Stream* stream : std::exchange(graph->streams, {})) {
    for (cudaGraphNode_t node : std::exchange(stream->capture, {}).nodes)
      call.require(joined.contains(node), "a stream has not been joined back into the capture");
  }
  *result = reinterpret_cast<cudaGraph_t>(open_captures().extract(graph.get()).mapped());
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes,
                                     FAKE_EDGE_DATA(const cudaGraphEdgeData**) std::size_t* count) {
  const ApiCall call(__func__);
  const CapturePoint& point = stream_of(call, handle).capture;
  if (call.is_refused()) return cudaErrorUnknown;
  *status = point.graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (!point.graph) return cudaSuccess;
  if (id != nullptr) *id = point.graph->id;
  if (graph != nullptr) *graph = reinterpret_cast<cudaGraph_t>(open_captures()[point.graph.get()]);
  if (nodes != nullptr) *nodes = point.nodes.data();
  if (count != nullptr) *count = point.nodes.size();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

cudaError_t cudaGraphAddEventRecordNode(cudaGraphNode_t* node, cudaGraph_t graph,
                                        const cudaGraphNode_t* after, std::size_t count,
                                        cudaEvent_t handle) {
  const ApiCall call(__func__);
  const std::shared_ptr<Event> event = event_of(call, handle);
  call.require_context(event->gpu, "event");
  if (call.is_refused()) return cudaErrorUnknown;
  *node = add_node(*handle_at(graph).graph,
                   {.gpu = event->gpu, .recorded = event, .after = {after, after + count}});
  return cudaSuccess;
}

cudaError_t cudaGraphAddDependencies(cudaGraph_t /*graph*/, const cudaGraphNode_t* from,
                                     const cudaGraphNode_t* to,
                                     FAKE_EDGE_DATA(const cudaGraphEdgeData*) std::size_t count) {
  const ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorUnknown;
  for (std::size_t i = 0; i < count; ++i) {
    call.require(std::ranges::count(node_at(to[i]).after, from[i]) == 0, "the edge exists already");
    node_at(to[i]).after.push_back(from[i]);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphRemoveDependencies(cudaGraph_t /*graph*/, const cudaGraphNode_t* from,
                                        const cudaGraphNode_t* to,
                                        FAKE_EDGE_DATA(const cudaGraphEdgeData*)
                                            std::size_t count) {
  const ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorUnknown;
  for (std::size_t i = 0; i < count; ++i)
    call.require(std::erase(node_at(to[i]).after, from[i]) == 1, "there is no such edge");
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, std::size_t* count) {
  const ApiCall call(__func__);
  call.require(nodes == nullptr, "the fake only counts nodes");
  *count = handle_at(graph).graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* handle, void* object, cudaHostFn_t destroy,
                                 unsigned references, unsigned /*flags*/) {
  const ApiCall call(__func__);
  call.require(references == 1, "the fake counts only one reference");
  if (call.is_refused()) return cudaErrorUnknown;
  // As in CUDA, the destructor runs on another thread.
  const auto release = [destroy](void* held) { std::thread(destroy, held).detach(); };
  *handle = reinterpret_cast<cudaUserObject_t>(new std::shared_ptr<void>(object, release));
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t handle, unsigned /*count*/) {
  delete reinterpret_cast<std::shared_ptr<void>*>(handle);
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t handle, unsigned count,
                                      unsigned flags) {
  const ApiCall call(__func__);
  if (call.is_refused()) return cudaErrorUnknown;
  handle_at(graph).user_objects.push_back(*reinterpret_cast<std::shared_ptr<void>*>(handle));
  return flags == cudaGraphUserObjectMove ? cudaUserObjectRelease(handle, count) : cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  const ApiCall call(__func__);
  const GraphHandle& source = handle_at(graph);
  *executable =
      reinterpret_cast<cudaGraphExec_t>(new GraphHandle{source.graph, source.user_objects});
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const ApiCall call(__func__);
  delete &handle_at(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(executable));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  ApiCall call(__func__);
  GraphHandle& graph = handle_at(executable);
  Stream& stream = stream_of(call, handle);
  await_room(call, stream);
  Replay replay{call, {stream.last, graph.latest_replay}};
  WorkList all = replay.before;
  for (const GraphNode& node : graph.graph->nodes) all.push_back(replay.start_node(node));
  ++*stream.queue;
  const Step keep_user_objects = [kept = graph.user_objects] { return true; };
  stream.last = schedule({stream.gpu, {}, keep_user_objects, stream.queue}, all);
  graph.latest_replay = stream.last;
  return cudaSuccess;
}

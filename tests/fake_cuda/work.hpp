// Streams, events and graphs. All of them turn into work that waits for other work.
#pragma once

#include <algorithm>
#include <optional>
#include <thread>

#include "fake_cuda/state.hpp"

namespace allfold::fake {

using WorkList = std::vector<std::shared_ptr<Work>>;

struct Work {
  int gpu;
  /// Empty if it only joins other work.
  std::string name;
  Step step;
  /// The count of unfinished work in its stream's queue, if it has a place there.
  std::shared_ptr<int> queue{};
  int unfinished_before = 0;
  WorkList dependents{};
  bool is_finished = false;
  bool was_seen_finished = false;
  /// By its context's clock.
  double finished_at = 0;
};

/// Has `work` run once all of `after` has finished. Null entries count as finished.
std::shared_ptr<Work> schedule(Work work, const WorkList& after);

struct Graph;

/// A place in a capture: the nodes that come just before it.
struct CapturePoint {
  std::shared_ptr<Graph> graph;
  std::vector<cudaGraphNode_t> nodes;
};

struct Event {
  int gpu = host;
  bool has_timing = false;
  std::shared_ptr<Work> work;
  /// If it was last recorded in a capture.
  CapturePoint captured;
  /// Empty once it has been destroyed.
  std::optional<Counted> counted;
};

struct Stream {
  int gpu = host;
  unsigned long long id = 0;
  std::shared_ptr<Work> last;
  std::shared_ptr<int> queue = std::make_shared<int>(0);
  CapturePoint capture;
  std::optional<Counted> counted;
};

struct GraphNode {
  int gpu = host;
  std::string name{};
  Step step{};
  std::shared_ptr<Event> awaited{};
  std::shared_ptr<Event> recorded{};
  std::vector<cudaGraphNode_t> after{};
};

struct Graph {
  unsigned long long id = 0;
  std::list<GraphNode> nodes;
  /// The streams that are capturing it, the one that began first.
  std::vector<Stream*> streams;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
};

/// A stream of the thread's context.
Stream& stream_of(const ApiCall& call, cudaStream_t handle);
std::shared_ptr<Event> event_of(const ApiCall& call, cudaEvent_t handle);
/// Blocks while the stream's queue is full, or another thread is waiting for the whole GPU.
void await_room(ApiCall& call, const Stream& stream);
/// Puts a node at the end of a stream that is capturing.
void capture(Stream& stream, GraphNode node);

}  // namespace allfold::fake

// A sequence is the launches that use the same protocol state, and so must run one at a time and in
// the order in which the host issued them, whatever their streams. That includes a graph's replays:
// the graph waits for the sequence's event, and records it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <type_traits>
#include <vector>

#include "gpu/launch/kernels.hpp"
#include "gpu/runtime/gpu.hpp"

namespace allfold::gpu {

/// Which graph capture a stream is part of; 0 for none.
std::uint64_t capture_of(cudaStream_t stream);

class Event {
 public:
  /// On the current GPU.
  Event(unsigned flags = cudaEventDisableTiming);

  [[nodiscard]] cudaEvent_t get() const { return event_.get(); }
  void record(cudaStream_t stream) const;
  /// Makes the stream wait for it.
  void block(cudaStream_t stream) const;

 private:
  /// The runtime's own function would make a context current.
  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, decltype(&cuEventDestroy)> event_;
};

struct GraphPolicy {
  /// Whether graphs get the nodes that order their replays. If not, nothing tells of a replay.
  bool is_ordered = true;
  /// Whether a replay may wait for another thread of this process to launch its own.
  bool needs_other_threads = false;
};

class Sequence {
 public:
  static constexpr std::size_t upload_bytes = 32 * Upload::capacity;

  /// `upload` is device memory for payloads that do not fit in a launch. `shared`, which outlives
  /// this, takes some of the same rank's launches until a capture closes it.
  Sequence(const GpuDevice& gpu, std::byte* upload, GraphPolicy graphs = {},
           Sequence* shared = nullptr);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence();

  /// Whether every sequence in this process `has_finished`.
  static bool all_have_finished();
  /// The same, and holding up the process's launches cannot block a replay that starts now.
  static bool all_are_idle();

  /// Whether all launches so far have finished. Any thread.
  [[nodiscard]] bool idle() const;
  /// The same, but it never throws: after CUDA has failed, nothing runs.
  [[nodiscard]] bool has_finished() const { return query() != cudaErrorNotReady; }
  [[nodiscard]] bool ever_captured() const { return ever_captured_; }
  [[nodiscard]] bool has_unordered_graphs() const { return ever_captured_ && !graphs_.is_ordered; }
  [[nodiscard]] bool is_closed() const { return is_closed_; }

 private:
  friend class Launcher;

  /// What the sequence has put into one capture.
  struct Captured {
    std::uint64_t id;
    Event last{};
    /// The node that records `last_`, and those that it comes after.
    cudaGraphNode_t record = nullptr;
    std::vector<cudaGraphNode_t> recorded_after{};
    std::set<const void*> kept{};
  };

  [[nodiscard]] cudaError_t query() const;
  [[nodiscard]] bool must_follow_shared();

  /// Each orders a stream after the launches so far. Streams are known by ids: handles are reused.
  void enter(cudaStream_t stream, std::uint64_t stream_id);
  /// Returns whether the stream's last node is now a wait.
  bool enter_capture(cudaStream_t stream, std::uint64_t capture);
  /// Each returns the event that marks the end of the new launches.
  const Event& leave(cudaStream_t stream, std::uint64_t stream_id);
  const Event& leave_capture(cudaStream_t stream);
  /// Between `enter_capture` and `leave_capture`. Keeps `object` for as long as the graph can run.
  void keep_in_graph(cudaStream_t stream, const std::shared_ptr<const void>& object);

  const GpuDevice& gpu_;
  std::byte* upload_;
  GraphPolicy graphs_;
  Sequence* shared_;
  /// `join_` orders a launch after its other streams, and `last_` marks the latest launch's end.
  Event join_, last_;
  /// Where `last_` was recorded, unless a replay has done that since.
  std::optional<std::uint64_t> stream_;
  /// The latest launch, and its capture.
  algorithms::Predecessor predecessor_ = algorithms::Predecessor::unknown;
  std::uint64_t predecessor_capture_ = 0;
  /// The latest first.
  std::list<Captured> captures_;
  std::atomic<bool> ever_captured_{false};
  std::atomic<bool> is_closed_{false};
};

}  // namespace allfold::gpu

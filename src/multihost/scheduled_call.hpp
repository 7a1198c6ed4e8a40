// One call in progress: its chunks' schedules, carried out `pipeline_depth` at a time.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "core/completion.hpp"
#include "core/reducer.hpp"
#include "health/monitor.hpp"
#include "plan/multihost_plan.hpp"
#include "transport/transport.hpp"

namespace allfold::multihost {

struct ScratchBuffer {
  std::shared_ptr<std::byte> memory;
  std::size_t bytes = 0;
};

/// What a rank's calls share.
struct MultihostContext {
  [[nodiscard]] transport::Transport& transport_to(int peer) const {
    return topology.hosts.of(peer) == topology.hosts.of(monitor.rank()) ? *shared_memory : *network;
  }

  health::Monitor& monitor;
  plan::MultihostTopology topology;
  /// How long another host may be silent.
  Seconds heartbeat;
  std::unique_ptr<Reducer> reducer;
  std::unique_ptr<transport::Transport> shared_memory;
  std::unique_ptr<transport::NetworkTransport> network;
  std::vector<ScratchBuffer> spare_scratch{};
  /// Of the fold in progress.
  std::vector<FoldBuffer> operands{};
  /// By signature, being in place, and being the first or the last chunk.
  std::map<std::array<std::uint64_t, 3>, std::shared_ptr<const plan::Schedule>> schedules{};
};

class ScheduledCall {
 public:
  /// `collective` counts the rank's collectives, and is 0 for a send or a receive.
  ScheduledCall(MultihostContext& context, Call call, std::uint64_t collective,
                std::shared_ptr<Completion> completion);
  ScheduledCall(const ScheduledCall&) = delete;
  ScheduledCall& operator=(const ScheduledCall&) = delete;
  ~ScheduledCall();

  /// As far as it can go without waiting; true if it has moved.
  bool advance();
  [[nodiscard]] bool finished() const;
  [[nodiscard]] bool awaits(int rank) const;
  /// The ranks that it `awaits`, and whether it is sending to each.
  [[nodiscard]] std::map<int, bool> awaited() const;

  /// Once it has begun, its `scalar_address` points to a copy in scratch memory.
  Call call;
  const std::uint64_t collective;
  const plan::MultihostPlan plan;
  const std::shared_ptr<Completion> completion;
  /// When it was first seen to be blocked; unset until then.
  Clock::time_point since{};

 private:
  /// Runs every `pipeline_depth`-th chunk, one after another.
  struct PipelineSlot {
    std::size_t chunk = 0;
    /// Null between chunks.
    std::shared_ptr<const plan::Schedule> schedule;
    std::size_t step = 0;
    /// The step's, once it has begun.
    std::optional<std::vector<transport::TransportRequest>> requests;
    Reducer::Fence fence;
    ScratchBuffer scratch;
  };

  void begin();
  bool advance(PipelineSlot& slot);
  void begin_chunk(PipelineSlot& slot);
  void begin_step(PipelineSlot& slot) const;
  bool advance_requests(PipelineSlot& slot) const;
  void end_step(PipelineSlot& slot);
  [[nodiscard]] std::byte* address(const PipelineSlot& slot, const plan::BufferRef& place) const;
  [[noreturn]] void throw_mismatch(const transport::TransportRequest& request) const;

  MultihostContext& context_;
  bool begun_ = false;
  /// Holds the pre-multiplied sum's scalar, if that was in the caller's memory.
  ScratchBuffer scalar_;
  Reducer::Fence ready_;
  std::array<PipelineSlot, transport::pipeline_depth> slots_;
};

}  // namespace allfold::multihost

// One call in progress: its chunks' schedules, carried out `window` at a time.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "core/completion.hpp"
#include "core/stager.hpp"
#include "health/monitor.hpp"
#include "numeric/partials.hpp"
#include "plan/multihost_plan.hpp"
#include "transport/network.hpp"

namespace allfold::multihost {

/// What a rank's jobs share.
struct Workshop {
  struct Scratch {
    std::shared_ptr<std::byte> memory;
    std::size_t bytes = 0;
  };

  [[nodiscard]] transport::Wires& wires_to(int peer) const {
    return topology.hosts.of(peer) == topology.hosts.of(monitor.rank()) ? *rings : *network;
  }

  health::Monitor& monitor;
  plan::MultihostTopology topology;
  /// How long another host may be silent.
  Seconds heartbeat;
  InstructionSet instruction_set;
  std::unique_ptr<Stager> stager;
  std::unique_ptr<transport::Wires> rings;
  std::unique_ptr<transport::Network> network;
  std::vector<Scratch> spare_scratch{};
  /// Of the fold in progress.
  std::vector<numeric::Operand> operands{};
  /// By signature, being in place, and being the first or the last chunk.
  std::map<std::array<std::uint64_t, 3>, std::shared_ptr<const plan::Schedule>> schedules{};
};

class Job {
 public:
  /// `collective` counts the rank's collectives, and is 0 for a send or a receive.
  Job(Workshop& workshop, Call call, std::uint64_t collective,
      std::shared_ptr<Completion> completion);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// As far as it can go without waiting; true if it has moved.
  bool advance();
  [[nodiscard]] bool finished() const;
  [[nodiscard]] bool awaits(int rank) const;
  /// The ranks that it `awaits`, and whether it is sending to each.
  [[nodiscard]] std::map<int, bool> awaited() const;

  const Call call;
  const std::uint64_t collective;
  const plan::MultihostPlan plan;
  const std::shared_ptr<Completion> completion;
  /// When it was first seen to be blocked; unset until then.
  Clock::time_point since{};

 private:
  /// The chunks whose number leaves one remainder.
  struct Strand {
    std::size_t chunk = 0;
    /// Null between chunks.
    std::shared_ptr<const plan::Schedule> schedule;
    std::size_t step = 0;
    /// The step's, once it has begun.
    std::optional<std::vector<transport::Parcel>> parcels;
    Stager::Fence fence;
    Workshop::Scratch scratch;
  };

  void begin();
  bool advance(Strand& strand);
  void begin_chunk(Strand& strand);
  void begin_step(Strand& strand) const;
  bool move_parcels(Strand& strand) const;
  void end_step(Strand& strand);
  [[nodiscard]] std::byte* address(const Strand& strand, const plan::Place& place) const;
  [[noreturn]] void refuse(const transport::Parcel& parcel) const;

  Workshop& workshop_;
  bool begun_ = false;
  /// Holds the pre-multiplied sum's scalar, if that was in the caller's memory.
  Workshop::Scratch scalar_;
  Stager::Fence ready_;
  numeric::StagedReduction reduction_;
  std::array<Strand, transport::window> strands_;
};

}  // namespace allfold::multihost

// From a call across hosts to the program that a kernel runs for it, on the host.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "gpu/device/algorithms/program.hpp"
#include "plan/multihost_plan.hpp"

namespace allfold::algorithms {

/// All of a call's program that does not depend on its buffers or its launch.
struct PlannedProgram {
  plan::MultihostPlan plan;
  bool allows_zero_copy;
  /// The kinds of the steps that block, in their order.
  std::vector<StepKind> waits;
  /// A `Program` and its lists.
  std::vector<std::byte> program;
};

/// One rank's. One thread at a time calls it.
class Schedules {
 public:
  /// A transfer of at most `most_copied_bytes` cannot use the network memory on the GPU.
  Schedules(plan::MultihostTopology topology, const protocol::ProxyEndpoint& proxy,
            std::size_t most_copied_bytes = 0)
      : topology_(std::move(topology)), proxy_(proxy), most_copied_bytes_(most_copied_bytes) {}

  [[nodiscard]] const plan::Hosts& hosts() const { return topology_.hosts; }
  [[nodiscard]] const protocol::ProxyEndpoint& proxy() const { return proxy_; }

  /// Null for a send or a receive within this host.
  std::shared_ptr<const PlannedProgram> find(const Call& call);

 private:
  [[nodiscard]] PlannedProgram plan(const Call& call) const;

  plan::MultihostTopology topology_;
  protocol::ProxyEndpoint proxy_;
  std::size_t most_copied_bytes_;
  /// By signature, count and being in place. The batches of a fused call differ only in the count.
  std::map<std::array<std::uint64_t, 4>, std::shared_ptr<const PlannedProgram>> known_;
};

/// Appends the program of `call` to a payload, and returns where it starts. It `is_alone` if its
/// launch has no other call. `inputs` has the address at which each rank of the host can read this
/// one's input, or is empty.
std::size_t put_program(std::vector<std::byte>& payload, const PlannedProgram& call, int first_slot,
                        bool is_alone, std::span<const std::byte* const> inputs);

/// The sizes that `limits` gives. The addresses are left to the caller.
protocol::ProxyEndpoint proxy_endpoint(const plan::LaneLimits& limits, int rank, int ranks);

}  // namespace allfold::algorithms

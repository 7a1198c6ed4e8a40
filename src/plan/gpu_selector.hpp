// Which algorithm and protocol a call takes on the GPUs of one host, and why. It depends only on
// facts that all ranks share, so all choose alike.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "allfold/options.hpp"
#include "plan/gpu_topology.hpp"

namespace allfold::plan {

/// Words that cost a call nothing until somebody asks for them.
struct Reason {
  const char* rule = "";
  /// The size that `rule` ends with, if it names a threshold.
  Threshold limit{};
};

struct Selection {
  Choice choice;
  Reason algorithm{};
  Reason protocol{};
  /// Why NVLS does not get this reduction, if it is between GPUs or multimem was forced.
  const char* no_multimem = nullptr;

  [[nodiscard]] std::string explain() const;
};

/// Throws InvalidArgumentError if `forced` could serve no call in this topology.
void check_forced(const GpuTopology& topology, Choice forced);

/// For a kernel on each rank. A forced multimem algorithm yields where it cannot serve: to refuse
/// would keep a job from its integer sums, and from shrinking to 7 ranks.
Selection select_gpu(const GpuCall& call, const GpuTopology& topology, Choice forced);

/// For a launch that has every rank's buffers. Nothing unless one kernel that never waits may do
/// the whole call.
std::optional<Selection> select_single_launch(const GpuCall& call, const GpuTopology& topology,
                                              Choice forced);
/// For a rank whose buffers are registered: what the call takes if those of all ranks are. Nothing
/// if that is not worth an offer. Ranks need not agree on it.
std::optional<Selection> select_zero_copy(const GpuCall& call, const GpuTopology& topology,
                                          Choice forced);
/// What those two count as.
Choice direct_choice(CallKind kind);

/// What a forced choice means on the CPU and across hosts.
Algorithm beyond_gpus(Algorithm forced);
Protocol beyond_gpus(Protocol forced);

}  // namespace allfold::plan

// Which kernel, algorithm and protocol a call takes on the GPUs of one host, and why. The launcher,
// `allfold plan` and `last_choice` all take their answer from `select_gpu`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "allfold/options.hpp"
#include "plan/gpu_plan.hpp"

namespace allfold::plan {

enum class GpuKernel : std::uint8_t {
  /// Runs any list of calls, with every algorithm and protocol.
  generic,
  /// Runs one short collective in registers.
  ll,
  /// The same for a one-shot sum or average, compiled for each type and for up to 2, 4 and 8 ranks.
  fixed_rank_ll,
  /// Runs one collective on the ranks' registered buffers.
  zero_copy,
  /// Runs one reduction over parts.
  parts,
  /// The same as `fixed_rank_ll` for parts of which each rank has one subtree.
  fixed_rank_parts,
  // These two do the work of all ranks, and wait for none.
  single_launch_reduce,
  single_launch_copy,
};

constexpr bool is_single_launch(GpuKernel kernel) {
  return kernel == GpuKernel::single_launch_reduce || kernel == GpuKernel::single_launch_copy;
}

std::string_view name(GpuKernel kernel);

/// What only the launching process knows about a call, so ranks may differ in these.
struct LaunchFacts {
  /// The launch has this call of every rank, and it cannot fail.
  bool has_all_ranks = false;
  /// The launch has no other call.
  bool is_alone = false;
  /// Peers may be able to use the buffers in place.
  bool is_registered = false;
  /// Both buffers start on a multiple of `vector_bytes`.
  bool is_aligned = false;
  bool in_place = false;
  /// The call is in a graph, whose replays cost the host nothing.
  bool is_captured = false;
};

/// Words that cost a call nothing until somebody asks for them.
struct Reason {
  const char* rule = "";
  /// The size that `rule` ends with, if it names a threshold.
  Threshold limit{};
};

struct GpuSelection {
  GpuKernel kernel = GpuKernel::generic;
  /// The kernel to launch if `kernel` is `zero_copy` and the buffers cannot be exported after all.
  /// Otherwise it is `kernel`.
  GpuKernel fallback = GpuKernel::generic;
  /// What `kernel` runs.
  Choice choice{};
  /// What `fallback` runs, and the zero-copy kernel too if a peer's buffers are not registered. It
  /// depends on no `LaunchFacts`, so all ranks have the same, and their kernels can work together
  /// whichever each has chosen. A single launch has no use for it.
  GpuPlan plan{};

  const char* kernel_reason = "";
  Reason algorithm_reason{};
  Reason protocol_reason{};
  /// Why NVLS does not get this reduction, if it is between GPUs or multimem was forced.
  const char* no_multimem = nullptr;

  /// How many times the ranks wait for each other, at the least.
  [[nodiscard]] int hops() const;
  /// The reasons for `choice`.
  [[nodiscard]] std::string explain() const;
};

/// The most bytes for each peer that go as LL packets.
std::size_t most_in_ll(const GpuTopology& topology);

/// The most bytes for which ranks with these links take a one-shot that is staged.
std::size_t most_in_staged_one_shot(const GpuTopology& topology);

/// Throws InvalidArgumentError if `forced` could serve no call in this topology.
void check_forced(const GpuTopology& topology, Choice forced);

/// A forced multimem algorithm yields where it cannot serve: to refuse would keep a job from its
/// integer sums, and from shrinking to 7 ranks.
GpuSelection select_gpu(const GpuCall& call, const GpuTopology& topology, Choice forced,
                        LaunchFacts facts = {});

/// What a forced choice means on the CPU and across hosts.
Algorithm beyond_gpus(Algorithm forced);
Protocol beyond_gpus(Protocol forced);

}  // namespace allfold::plan

#include "plan/gpu_parts.hpp"

#include <cstdint>

namespace allfold::plan {
namespace {

Choice choose_for_parts(const Call& call, const GpuTopology& topology, Choice forced) {
  const Dealing& dealing = call.parts->dealing;
  const std::size_t bytes = call.count * dealing.most_bytes();
  if (!has_slices(call.kind) || topology.ranks == 1) return {Algorithm::one_shot, Protocol::simple};
  const Algorithm algorithm = beyond_gpus(forced.algorithm);
  const bool wants_slices = algorithm == Algorithm::automatic
                                ? bytes > most_in_staged_one_shot(topology)
                                : algorithm == Algorithm::two_shot;
  if (wants_slices && dealing.parts() > 1) return {Algorithm::two_shot, Protocol::simple};
  const bool wants_packets = forced.protocol == Protocol::automatic ? bytes <= most_in_ll(topology)
                                                                    : uses_packets(forced.protocol);
  // A rank keeps its own subtrees beside the packets, in memory that would not outlast a pause.
  const bool takes_packets = wants_packets && !topology.time_sliced &&
                             dealing.most_bytes() * vector_bytes <= topology.packet_bytes;
  return {Algorithm::one_shot, takes_packets ? Protocol::ll : Protocol::simple};
}

/// Whether a thread can keep four partials of each rank, and of each of its own parts, in
/// registers.
bool fits_fixed_ranks(const Call& call, int rank, int ranks) {
  const CallParts& parts = *call.parts;
  const Dealing& dealing = parts.dealing;
  const std::uintptr_t addresses = reinterpret_cast<std::uintptr_t>(call.input) |
                                   reinterpret_cast<std::uintptr_t>(call.output) | parts.stride;
  return is_among_all(call.kind) && is_common_reduction(call.type, call.op) &&
         size_of(call.type) > 1 && ranks <= register_ranks &&
         std::ssize(dealing.subtrees()) == ranks && dealing.is_regular() &&
         dealing.most_bytes() == sizeof(float) &&
         parts.buffers_of(dealing.subtrees()[rank]) <= register_ranks &&
         (addresses | call.count * sizeof(float)) % vector_bytes == 0;
}

}  // namespace

GpuSelection select_gpu_parts(const Call& call, const GpuTopology& topology, Choice forced,
                              int rank, bool is_alone) {
  const Choice choice = choose_for_parts(call, topology, forced);
  const GpuPlan plan = plan_gpu_parts(call, topology, choice);
  GpuKernel kernel = GpuKernel::generic;
  if (is_alone && !topology.time_sliced && !call.uneven &&
      call.parts->dealing.subtrees().size() <= most_lone_subtrees) {
    const bool is_short = choice.protocol == Protocol::ll && plan.hops == 1;
    kernel = is_short && fits_fixed_ranks(call, rank, topology.ranks) ? GpuKernel::fixed_rank_parts
                                                                      : GpuKernel::parts;
  }
  return {.kernel = kernel, .fallback = kernel, .choice = choice, .plan = plan};
}

}  // namespace allfold::plan

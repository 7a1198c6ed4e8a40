#include "plan/gpu_plan.hpp"

#include <algorithm>

#include "util/math.hpp"

namespace allfold::plan {
namespace {

constexpr std::size_t kib = 1024;

/// The same as `packet_grain` for the other protocols.
constexpr std::size_t bulk_grain = 8 * kib;
/// With nothing to stage, chunks only keep the channels on neighbouring memory.
constexpr std::size_t direct_chunk = 256 * kib;

std::size_t longest_chunk(CallKind kind, Choice choice, const GpuTopology& topology) {
  const bool sliced = is_sliced(choice.algorithm);
  if (choice.protocol == Protocol::ll) return topology.packet_bytes;
  if (choice.protocol == Protocol::ll128) return topology.ll128_bytes;
  if (choice.protocol == Protocol::direct) {
    if (sliced) return direct_chunk;
    // In place, each sender's bytes wait in their own piece of the slot.
    if (copies_over_input_in_place(kind)) return topology.piece_bytes;
  }
  return sliced || scatters(kind) ? topology.piece_bytes : topology.slot_bytes;
}

/// Spreads `plan.span` evenly over as many of `channels` as it is worth, in as few rounds as fit.
void share_out(GpuPlan& plan, int channels, std::size_t grain, std::size_t longest) {
  const std::size_t span = std::max<std::size_t>(plan.span, 1);
  const std::size_t used =
      std::min<std::size_t>(divide_up(span, std::min(grain, longest)), channels);
  const std::size_t rounds = divide_up(span, used * longest);
  plan.chunk = std::min(in_whole_lines(divide_up(span, used * rounds)), longest);
  plan.channels = static_cast<int>(std::min(used, divide_up(span, plan.chunk)));
  plan.hops = static_cast<int>(divide_up(span, plan.chunk * plan.channels));
}

int hops_for(int rounds, Algorithm algorithm) {
  if (algorithm == Algorithm::general || algorithm == Algorithm::multimem_one_shot)
    return rounds + 1;
  return is_sliced(algorithm) ? 2 * rounds : rounds;
}

}  // namespace

GpuPlan plan_gpu(const GpuCall& call, const GpuTopology& topology, Choice choice) {
  GpuPlan plan{.choice = choice, .span = call.bytes};
  if (is_point_to_point(call.kind)) {
    share_out(plan, topology.queues, bulk_grain, topology.queue_bytes);
    return plan;
  }
  if (is_sliced(plan.choice.algorithm)) plan.span = topology.slice_of(call.bytes);

  const std::size_t longest = longest_chunk(call.kind, plan.choice, topology);
  if (has_pairwise_counts(call.kind)) {
    plan.chunk = longest;
    plan.channels = topology.channels;
    return plan;
  }
  const std::size_t grain = uses_packets(plan.choice.protocol) ? packet_grain : bulk_grain;
  share_out(plan, topology.channels, in_whole_lines(grain / topology.peers()), longest);
  plan.hops = hops_for(plan.hops, plan.choice.algorithm);
  return plan;
}

GpuPlan plan_gpu_parts(const Call& call, const GpuTopology& topology, Choice choice) {
  const std::size_t width = call.parts->dealing.most_bytes();
  const bool two_shot = choice.algorithm == Algorithm::two_shot;
  GpuPlan plan{.choice = choice, .span = divide_up(call.count, two_shot ? topology.ranks : 1)};
  std::size_t longest = (scatters(call.kind) ? topology.piece_bytes : topology.slot_bytes) / width;
  if (two_shot)
    longest = topology.slot_bytes / (topology.ranks * width + size_of(call.shared_result_type()));
  if (choice.protocol == Protocol::ll) longest = topology.packet_bytes / width;
  // Four elements keep the partials aligned that follow one-byte inputs.
  longest = round_down(longest, longest > 1024 ? 128 : longest >= vector_bytes ? vector_bytes : 4);
  const std::size_t grain = choice.protocol == Protocol::ll ? packet_grain : bulk_grain;
  share_out(plan, topology.channels, in_whole_lines(divide_up(grain / topology.peers(), width)),
            longest);
  plan.hops += two_shot ? 1 : 0;
  return plan;
}

std::uint32_t chunk_in_place(std::size_t bytes, int channels) {
  const std::size_t rounds = std::max<std::size_t>(divide_up(bytes, channels * direct_chunk), 1);
  return static_cast<std::uint32_t>(in_whole_lines(divide_up(bytes, channels * rounds)));
}

}  // namespace allfold::plan

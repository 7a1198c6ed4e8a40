#include "plan/gpu_plan.hpp"

#include <algorithm>

#include "base/math.hpp"

namespace allfold::plan {
namespace {

constexpr std::size_t kib = 1024;

// Crossovers measured on one H200, in the bytes that a rank receives in a hop.
constexpr std::size_t packet_limit = 400 * kib;
constexpr std::size_t staged_one_shot_limit = 4096 * kib;

/// A channel is worth starting for this many bytes from all peers together.
constexpr std::size_t packet_grain = 4 * kib;
constexpr std::size_t bulk_grain = 8 * kib;
/// With nothing to stage, chunks only keep the channels on neighbouring memory.
constexpr std::size_t direct_chunk = 256 * kib;

bool has_two_shot(CallKind kind) {
  return kind == CallKind::all_reduce || kind == CallKind::reduce;
}

/// Whether a rank offers each peer different bytes.
bool offers_pieces(CallKind kind) {
  switch (kind) {
    case CallKind::reduce_scatter:
    case CallKind::reduce_scatter_uneven:
    case CallKind::scatter:
    case CallKind::all_to_all:
    case CallKind::all_to_all_uneven: return true;
    default: return false;
  }
}

/// Whole cache lines once that wastes little, and whole vectors always.
std::size_t align(std::size_t bytes) { return round_up(bytes, bytes > 1024 ? 128 : 16); }

std::size_t peers(const GpuTopology& topology) { return std::max(topology.ranks - 1, 1); }

std::size_t slice_of(std::size_t bytes, const GpuTopology& topology) {
  return align(divide_up(bytes, topology.ranks));
}

/// Packets need no fence, but take twice the bytes, and pay only while one round holds them all.
bool suits_packets(std::size_t span, const GpuTopology& topology) {
  return span <= topology.thresholds.ll_up_to.value_or(std::min(
                     packet_limit / peers(topology), topology.channels * topology.packet_bytes));
}

Algorithm choose_algorithm(CallKind kind, std::size_t bytes, const GpuTopology& topology,
                           Choice forced) {
  if (!has_two_shot(kind)) return Algorithm::one_shot;
  if (forced.algorithm != Algorithm::automatic) return forced.algorithm;
  if (forced.protocol == Protocol::direct) return Algorithm::two_shot;
  if (const Threshold most = topology.thresholds.one_shot_up_to; most.is_set())
    return bytes <= most.value_or(0) ? Algorithm::one_shot : Algorithm::two_shot;
  // Between processes that take turns, a hop costs more than any amount of reading.
  if (topology.time_sliced || suits_packets(bytes, topology)) return Algorithm::one_shot;
  if (topology.shared_addresses || suits_packets(slice_of(bytes, topology), topology)) {
    return Algorithm::two_shot;
  }
  return bytes <= staged_one_shot_limit / peers(topology) ? Algorithm::one_shot
                                                          : Algorithm::two_shot;
}

Protocol choose_protocol(CallKind kind, std::size_t span, const GpuTopology& topology) {
  // The size of an uneven all-to-all is a local fact.
  if (kind != CallKind::all_to_all_uneven && !topology.time_sliced &&
      suits_packets(span, topology)) {
    return Protocol::ll;
  }
  return topology.shared_addresses ? Protocol::direct : Protocol::simple;
}

std::size_t longest_chunk(CallKind kind, Choice choice, const GpuTopology& topology) {
  const bool two_shot = choice.algorithm == Algorithm::two_shot;
  if (choice.protocol == Protocol::ll) return topology.packet_bytes;
  if (choice.protocol == Protocol::direct && two_shot) return direct_chunk;
  return two_shot || offers_pieces(kind) ? topology.piece_bytes : topology.slot_bytes;
}

/// Spreads `plan.span` evenly over as many of `channels` as it is worth, in as few rounds as fit.
void share_out(GpuPlan& plan, int channels, std::size_t grain, std::size_t longest) {
  const std::size_t span = std::max<std::size_t>(plan.span, 1);
  const std::size_t used =
      std::min<std::size_t>(divide_up(span, std::min(grain, longest)), channels);
  const std::size_t rounds = divide_up(span, used * longest);
  plan.chunk = std::min(align(divide_up(span, used * rounds)), longest);
  plan.channels = static_cast<int>(std::min(used, divide_up(span, plan.chunk)));
  plan.hops = static_cast<int>(divide_up(span, plan.chunk * plan.channels));
}

}  // namespace

GpuPlan plan_gpu(CallKind kind, std::size_t bytes, const GpuTopology& topology, Choice forced) {
  GpuPlan plan{.choice = {Algorithm::one_shot, Protocol::simple}, .span = bytes};
  if (is_point_to_point(kind)) {
    share_out(plan, topology.queues, bulk_grain, topology.queue_bytes);
    return plan;
  }
  plan.choice.algorithm = choose_algorithm(kind, bytes, topology, forced);
  const bool two_shot = plan.choice.algorithm == Algorithm::two_shot;
  if (two_shot) plan.span = slice_of(bytes, topology);
  plan.choice.protocol = forced.protocol != Protocol::automatic
                             ? forced.protocol
                             : choose_protocol(kind, plan.span, topology);

  const std::size_t longest = longest_chunk(kind, plan.choice, topology);
  if (kind == CallKind::all_to_all_uneven) {
    plan.chunk = longest;
    plan.channels = topology.channels;
    return plan;
  }
  const std::size_t grain = plan.choice.protocol == Protocol::ll ? packet_grain : bulk_grain;
  share_out(plan, topology.channels, align(grain / peers(topology)), longest);
  if (two_shot) plan.hops *= 2;
  return plan;
}

bool may_fuse(CallKind kind, Choice forced) {
  if (is_point_to_point(kind)) return true;
  if (has_two_shot(kind) && forced.algorithm == Algorithm::one_shot) return false;
  return forced.protocol == Protocol::automatic || forced.protocol == Protocol::direct;
}

Choice fused_choice(CallKind kind) {
  return {has_two_shot(kind) ? Algorithm::two_shot : Algorithm::one_shot, Protocol::direct};
}

}  // namespace allfold::plan

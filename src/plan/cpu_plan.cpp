#include "plan/cpu_plan.hpp"

#include <bit>

namespace allfold::plan {
namespace {

constexpr std::size_t kib = 1024;
/// Zero-copy costs a closing round, which a saved copy must pay for.
constexpr std::size_t least_for_zero_copy = 16 * kib;
constexpr std::size_t least_for_zero_copy_when_oversubscribed = 64 * kib;
/// Up to this many bytes of rows for each rank, the fused call measures faster without zero-copy.
constexpr std::size_t most_staged_own_rows = 128 * kib;

/// A longer broadcast overlaps its steps instead of the chunks of one.
constexpr std::size_t most_for_one_broadcast_step = 512 * kib;

/// Two ranks with a core each.
bool is_pair(const CpuTopology& topology) {
  return topology.ranks == 2 && !topology.oversubscribed;
}

/// Beyond this, memory that changes direction each round is faster, where there is such memory and
/// the ranks run at once.
std::size_t most_for_ll(CallKind kind, const CpuTopology& topology) {
  if (is_pair(topology)) return 3 * kib;
  return topology.oversubscribed || kind == CallKind::broadcast ? 2 * kib : kib;
}

/// One-shot saves a round, but every rank reads all of every input.
std::size_t most_for_one_shot(const CpuTopology& topology) {
  if (topology.ranks <= 2) return 16 * kib;
  return (topology.oversubscribed ? 96 * kib : 8 * kib) / (topology.ranks - 1);
}

Algorithm choose_algorithm(CallKind kind, std::size_t bytes, const CpuTopology& topology) {
  if (!has_slices(kind)) return Algorithm::one_shot;
  if (topology.forced.algorithm != Algorithm::automatic) return topology.forced.algorithm;
  if (topology.forced.protocol == Protocol::ll || topology.ranks == 1) return Algorithm::one_shot;
  const std::size_t most = topology.thresholds.one_shot_up_to.value_or(most_for_one_shot(topology));
  return bytes <= most ? Algorithm::one_shot : Algorithm::two_shot;
}

/// Two ranks write only lines that they have just read when they stage an all-reduce. Zero-copy
/// leaves their buffers in each other's caches, from which they must take them back.
bool stages_faster(CallKind kind, std::size_t bytes, const CpuTopology& topology) {
  return kind == CallKind::all_reduce && is_pair(topology) &&
         topology.forced.protocol == Protocol::automatic &&
         !topology.thresholds.direct_from.is_set() &&
         bytes < (topology.vendor == CpuVendor::amd ? 1024 : 512) * kib;
}

std::size_t longest_step(CallKind kind, std::size_t bytes, bool addressed,
                         const CpuTopology& topology) {
  const int ranks = topology.ranks;
  const std::size_t room = addressed ? cpu_mailbox_bytes(ranks) : cpu_slot_bytes(ranks);
  // Many peers' steps must fit in a core's own cache, since Intel's shared one is slow.
  if (topology.vendor == CpuVendor::intel && ranks > 2 && !topology.oversubscribed &&
      kind != CallKind::broadcast)
    return std::min(room, (addressed ? 1 : ranks) * 32 * kib);
  // A reduction has more buffers to keep in its core's cache.
  const std::size_t reduced = is_pair(topology) ? 128 * kib : 64 * kib;
  if (is_reduction(kind)) return std::min(room, (addressed ? 1 : ranks) * reduced);
  if (topology.oversubscribed) return room;
  if (kind == CallKind::broadcast)
    return std::min(room,
                    bytes <= most_for_one_broadcast_step ? most_for_one_broadcast_step : 128 * kib);
  return std::min(room, std::max<std::size_t>(addressed ? 0 : ranks * 64 * kib, 256 * kib));
}

}  // namespace

bool cpu_is_worth_zero_copy(std::size_t bytes, const CpuTopology& topology) {
  if (topology.forced.protocol != Protocol::automatic)
    return topology.forced.protocol == Protocol::direct;
  return bytes >= topology.thresholds.direct_from.value_or(
                      topology.oversubscribed ? least_for_zero_copy_when_oversubscribed
                                              : least_for_zero_copy);
}

CpuPlan plan_cpu(CallKind kind, std::size_t bytes, const CpuTopology& topology) {
  const Algorithm algorithm = choose_algorithm(kind, bytes, topology);
  const bool two_shot = algorithm == Algorithm::two_shot;
  const std::size_t parts = two_shot || scatters(kind) ? topology.ranks : 1;
  const Protocol forced = topology.forced.protocol;

  const std::size_t packed = cpu_packed_bytes(bytes);
  const bool wants_ll =
      forced == Protocol::automatic
          ? packed * parts <= topology.thresholds.ll_up_to.value_or(most_for_ll(kind, topology))
          : forced == Protocol::ll;
  if (wants_ll && !two_shot && !is_uneven(kind)) {
    if (packed * parts <= cpu_ll_capacity) return {{algorithm, Protocol::ll}, packed};
    const std::size_t step = round_down(cpu_ll_capacity / parts, cpu_packed_bytes(1));
    if (step > 0) return {{algorithm, Protocol::ll}, step};
  }

  const std::size_t part =
      longest_step(kind, bytes, two_shot || cpu_one_shot_is_addressed(kind, topology), topology);
  if (has_pairwise_counts(kind)) bytes = cpu_slot_bytes(topology.ranks);
  const std::size_t transfer = two_shot ? divide_up(bytes, parts) : bytes;
  const bool is_direct =
      cpu_is_worth_zero_copy(bytes, topology) && !stages_faster(kind, bytes, topology);
  return {{algorithm, is_direct ? Protocol::direct : Protocol::simple},
          std::min(part, round_up(transfer, shortest_cache_line))};
}

std::size_t cpu_broadcast_chunk(std::size_t bytes, const CpuTopology& topology) {
  if (topology.oversubscribed || bytes > most_for_one_broadcast_step) return bytes;
  return std::clamp(round_up(bytes / 8, shortest_cache_line), 8 * kib, 32 * kib);
}

std::size_t cpu_short_limit(CallKind kind, const CpuTopology& topology) {
  if (is_point_to_point(kind)) return topology.forced.protocol == Protocol::direct ? 0 : 16 * kib;
  std::size_t limit = 0;
  for (std::size_t stride = std::bit_floor(cpu_ll_capacity); stride > 0; stride /= 2) {
    const std::size_t bytes = limit + stride - 1;
    const CpuPlan plan = plan_cpu(kind, bytes, topology);
    if (plan.choice.protocol == Protocol::ll && plan.step >= bytes) limit += stride;
  }
  return limit;
}

CpuPlan plan_cpu_parts(const Call& call, const CpuTopology& topology) {
  const Dealing& dealing = call.parts->dealing;
  const std::size_t width = std::max(dealing.most_bytes(), size_of(call.shared_result_type()));
  const std::size_t bytes = call.count * width;
  const bool has_work_to_share = dealing.parts() > 1 && topology.ranks > 1;
  const Algorithm algorithm =
      has_work_to_share ? choose_algorithm(call.kind, bytes, topology) : Algorithm::one_shot;
  const bool two_shot = algorithm == Algorithm::two_shot;
  const std::size_t most =
      longest_step(call.kind, bytes, two_shot || scatters(call.kind), topology) / width;
  const std::size_t wanted =
      round_up(divide_up(call.count, two_shot ? topology.ranks : 1), shortest_cache_line);
  return {
      {algorithm, Protocol::simple},
      std::min(wanted, most < shortest_cache_line ? most : round_down(most, shortest_cache_line))};
}

std::optional<CpuPlan> plan_cpu_own_rows(const FusedNorm& norm, const CpuTopology& topology) {
  const std::size_t ranks = topology.ranks;
  if (norm.rows < ranks) return std::nullopt;
  const std::size_t bytes = norm.rows * norm.row_bytes();
  CpuPlan plan = plan_cpu(CallKind::all_reduce, bytes, topology);
  if (ranks == 1) return CpuPlan{plan.choice, cpu_direct_step};
  if (plan.choice.algorithm != Algorithm::two_shot) return std::nullopt;
  if (topology.forced.protocol == Protocol::automatic &&
      !topology.thresholds.direct_from.is_set() && bytes <= ranks * most_staged_own_rows)
    plan.choice.protocol = Protocol::simple;
  return CpuPlan{plan.choice, longest_step(CallKind::all_reduce, bytes, true, topology)};
}

bool cpu_may_use_single_copy(const CpuTopology& topology) {
  return topology.forced.protocol == Protocol::automatic
             ? topology.vendor == CpuVendor::intel &&
                   topology.thresholds.direct_from != Threshold{Threshold::unlimited}
             : topology.forced.protocol == Protocol::direct;
}

// Staging has both ends copy at once, so it wins while the sender has nothing else to do. It also
// wins while the buffers fit in a core's own cache, and again when they are long enough to stream.
bool cpu_uses_single_copy(CallKind kind, std::size_t bytes, bool sender_is_busy,
                          const CpuTopology& topology) {
  if (is_reduction(kind)) return false;
  if (topology.forced.protocol == Protocol::direct) return true;
  constexpr std::size_t mib = kib * kib;
  const std::size_t all = bytes * topology.ranks;
  const bool oversubscribed = topology.oversubscribed;
  if (bytes < 64 * kib || topology.vendor != CpuVendor::intel) return false;
  switch (kind) {
    case CallKind::send:
      if (bytes >= 16 * mib) return false;
      return oversubscribed ? bytes > (sender_is_busy ? 128 : 256) * kib
                            : sender_is_busy && bytes >= mib;
    case CallKind::all_to_all:
    case CallKind::all_to_all_uneven:
      return all >= (oversubscribed ? mib / 2 : mib) && all < (is_pair(topology) ? 8 : 4) * mib;
    case CallKind::all_gather: return is_pair(topology) && all >= 2 * mib && all < 8 * mib;
    case CallKind::broadcast:
      return is_pair(topology) && sender_is_busy && bytes > most_for_one_broadcast_step &&
             bytes <= 8 * mib;
    case CallKind::scatter: return true;
    default: return false;
  }
}

bool cpu_send_is_zero_copy(std::size_t bytes, const CpuTopology& topology) {
  // A zero-copy send waits for its receive, where a staged one of modest size would not. So no
  // threshold lowers this: a program that ran might then deadlock.
  constexpr std::size_t least = 64 * kib;
  if (topology.forced.protocol != Protocol::automatic)
    return topology.forced.protocol == Protocol::direct;
  return bytes >= least && bytes >= topology.thresholds.direct_from.value_or(0);
}

}  // namespace allfold::plan

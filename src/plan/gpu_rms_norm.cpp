#include "plan/gpu_rms_norm.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "plan/gpu_selector.hpp"
#include "util/math.hpp"

namespace allfold::plan {
namespace {

/// A vector for each of a warp's threads, and what they keep in registers.
constexpr std::size_t segment_bytes = 32 * vector_bytes;
constexpr std::size_t warp_bytes = segment_bytes * row_vectors;
/// On one GPU and more than two ranks, zero-copy two-shot is faster from here on, once a block has
/// several rows.
constexpr std::size_t least_two_shot_bytes = std::size_t{256} << 10U;

std::size_t row_warps(const FusedNorm& norm) {
  return std::min<std::size_t>(std::bit_ceil(divide_up(norm.row_bytes(), warp_bytes)),
                               norm_block_warps);
}

/// How many rows a block takes at once.
std::size_t most_block_rows(const FusedNorm& norm) { return norm_block_warps / row_warps(norm); }

Algorithm choose_algorithm(const FusedNorm& norm, const GpuTopology& topology, Choice forced) {
  if (forced.algorithm != Algorithm::automatic) return forced.algorithm;
  // One-shot reads every rank's rows, but a block that has them all at once does little else. On
  // one GPU that decides, and the crossovers of a plain all-reduce do not apply.
  bool is_short = norm.rows <= topology.channels * most_block_rows(norm);
  if (topology.separate_gpus) {
    is_short &= norm.rows * norm.row_bytes() <=
                topology.thresholds.one_shot_up_to.value_or(multi_gpu_one_shot_limit);
  }
  return is_short ? Algorithm::one_shot : Algorithm::two_shot;
}

/// Between GPUs, packets cross a link once, where staging takes three trips.
bool prefers_packets(const FusedNorm& norm, const GpuTopology& topology, Choice forced) {
  if (forced.protocol != Protocol::automatic) return forced.protocol == Protocol::ll;
  return topology.separate_gpus && norm.rows * norm.row_bytes() <= most_in_ll(topology);
}

/// Nothing unless there are threads for all vectors.
std::optional<FusedKernelPlan> plan_split_rows(const FusedNorm& norm, const GpuTopology& topology,
                                               Protocol protocol) {
  if (topology.ranks > register_ranks || !fits_in_registers(norm) || norm.rows == 0 ||
      std::cmp_greater(norm.rows, topology.channels))
    return std::nullopt;
  const bool packets = protocol == Protocol::ll;
  const int steps =
      packets || norm.row_bytes() <= longest_split_chunk ? 1 : most_split_steps(topology.ranks);
  const std::size_t longest =
      round_down(packets ? topology.packet_bytes
                         : std::min<std::size_t>(longest_split_chunk, topology.slot_bytes / steps),
                 segment_bytes);
  const std::size_t step_bytes = divide_up(norm.row_bytes(), steps);
  const std::size_t even = divide_up(step_bytes, topology.channels / norm.rows);
  if (even > longest) return std::nullopt;
  // Channels take 0.5 µs to swap their results, so a staged row is split among as few as can be.
  const std::size_t worthwhile =
      packets ? std::min(packet_grain / topology.peers(), longest) : longest;
  const std::size_t row_channels =
      divide_up(step_bytes, round_up(std::max(even, worthwhile), segment_bytes));
  const std::size_t chunk = round_up(divide_up(step_bytes, row_channels), segment_bytes);
  return FusedKernelPlan{.choice = {Algorithm::one_shot, protocol},
                         .channels = static_cast<int>(norm.rows * row_channels),
                         .row_channels = static_cast<int>(row_channels),
                         .split_steps = steps,
                         .split_chunk = static_cast<std::uint32_t>(chunk)};
}

}  // namespace

bool fits_in_registers(const FusedNorm& norm) {
  return norm.row_bytes() % vector_bytes == 0 && norm.row_bytes() <= norm_block_warps * warp_bytes;
}

std::uint8_t row_warps_log2(const FusedNorm& norm) { return std::countr_zero(row_warps(norm)); }

std::optional<FusedKernelPlan> plan_fused_kernel(const FusedNorm& norm, const GpuTopology& topology,
                                                 Choice forced) {
  // Only the generic kernel can pause, or serve several ranks.
  if (topology.time_sliced || topology.shares_launches) return std::nullopt;
  if (topology.ranks < 2 || topology.ranks > most_zero_copy_ranks) return std::nullopt;
  const Algorithm algorithm = choose_algorithm(norm, topology, forced);
  if (algorithm == Algorithm::one_shot && prefers_packets(norm, topology, forced)) {
    if (auto plan = plan_split_rows(norm, topology, Protocol::ll)) return plan;
  }
  if (forced.protocol != Protocol::automatic && forced.protocol != Protocol::simple)
    return std::nullopt;
  if (algorithm == Algorithm::one_shot) {
    if (auto plan = plan_split_rows(norm, topology, Protocol::simple)) return plan;
  }
  if (algorithm != Algorithm::one_shot && algorithm != Algorithm::two_shot) return std::nullopt;

  const bool two_shot = algorithm == Algorithm::two_shot;
  // A row's scale is staged in the half of a piece that its float8 output leaves.
  const std::size_t room = (two_shot ? topology.piece_bytes : topology.slot_bytes) /
                           std::max<std::size_t>(norm.row_bytes(), 2 * sizeof(float));
  if (room == 0) return std::nullopt;
  // Even an empty call has one round, in which ranks compare signatures.
  RowShares shares{};
  shares.rank_rows = std::max<std::size_t>(divide_up(norm.rows, two_shot ? topology.ranks : 1), 1);
  shares.channel_rows = divide_up(shares.rank_rows, topology.channels);
  shares.round_rows = divide_up(shares.channel_rows, divide_up(shares.channel_rows, room));
  const bool is_short = !two_shot && norm.rows > 0 && fits_in_registers(norm) &&
                        topology.ranks <= register_ranks &&
                        shares.channel_rows <= std::min(most_block_rows(norm), room);
  return FusedKernelPlan{
      .choice = {algorithm, Protocol::simple},
      .channels = static_cast<int>(divide_up(shares.rank_rows, shares.channel_rows)),
      .shares = shares,
      .is_short = is_short};
}

std::optional<Algorithm> zero_copy_algorithm(const FusedNorm& norm, const FusedKernelPlan& plan,
                                             const GpuTopology& topology, Choice forced,
                                             bool is_captured) {
  const std::size_t bytes = norm.rows * norm.row_bytes();
  const Thresholds& thresholds = topology.thresholds;
  if (!topology.can_zero_copy || forced.protocol != Protocol::automatic ||
      plan.choice.protocol == Protocol::ll || bytes == 0 ||
      bytes < std::max(thresholds.direct_from.value_or(0), thresholds.lend_from.value_or(0)))
    return std::nullopt;
  if (plan.choice.algorithm == Algorithm::two_shot ||
      (forced.algorithm == Algorithm::automatic && topology.ranks > 2 &&
       bytes >= least_two_shot_bytes && plan.shares.channel_rows > 1))
    return Algorithm::two_shot;
  // Staging takes a hop less, and an eager call would have to ask the driver about its buffer.
  if ((plan.is_short || plan.row_channels != 0) &&
      (thresholds.lend_from.is_set() || (is_captured && !topology.separate_gpus)))
    return Algorithm::one_shot;
  return std::nullopt;
}

}  // namespace allfold::plan

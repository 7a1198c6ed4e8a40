// How GPUs run an all-reduce with RMSNorm: in one kernel where the placement allows that, and
// otherwise in two steps, as an all-reduce and a kernel that normalizes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "allfold/rms_norm.hpp"
#include "core/fused_norm.hpp"
#include "plan/gpu_topology.hpp"

namespace allfold::plan {

inline constexpr std::uint32_t longest_row_bytes = RmsNorm::longest_row * sizeof(float);
/// A block has this many warps, and each thread keeps this many vectors of a row in registers.
inline constexpr std::uint32_t norm_block_warps = 8;
inline constexpr std::uint32_t row_vectors = 4;
/// Where channels share a row, a warp has one of its segments, and a thread one vector of a chunk.
inline constexpr std::uint32_t most_row_segments = norm_block_warps * row_vectors;
inline constexpr std::uint32_t longest_split_chunk = 8192;
/// How many chunks a block has the registers for, unless it uses packets.
constexpr int most_split_steps(int ranks) { return ranks <= 4 ? 2 : 1; }
/// A channel has a word for each segment's sum of squares, and one for its largest magnitude.
inline constexpr std::size_t channel_partials_bytes = 2 * sizeof(std::uint64_t) * most_row_segments;
/// In two steps, a float8 output's sums wait here, so a long call goes in batches.
inline constexpr std::size_t sums_scratch_bytes = std::size_t{2} << 20U;

/// Whether the rows are whole vectors, of which a block has room for one or more in its registers.
bool fits_in_registers(const FusedNorm& norm);
/// The logarithm of how many warps share a row.
std::uint8_t row_warps_log2(const FusedNorm& norm);

/// How many rows a rank normalizes, how many of those a channel does, and how many it stages at a
/// time.
struct RowShares {
  std::size_t rank_rows;
  std::size_t channel_rows;
  std::size_t round_rows;
};

/// All ranks have the same. It is what runs unless they all offer their buffers.
struct FusedKernelPlan {
  /// The protocol is `ll` or `simple`.
  Choice choice{};
  int channels = 1;
  /// How many channels share a row, and how many chunks of it each has. With 0, they take whole
  /// rows.
  int row_channels = 0;
  int split_steps = 1;
  std::uint32_t split_chunk = 0;
  /// For whole rows, which are staged.
  RowShares shares{};
  /// Whether that is one-shot, and each block has room for all its rows in its registers.
  bool is_short = false;
};

/// Nothing if the call takes two steps. `topology` must have all of the communicator's ranks.
std::optional<FusedKernelPlan> plan_fused_kernel(const FusedNorm& norm, const GpuTopology& topology,
                                                 Choice forced);
/// What a rank with aligned, registered buffers offers to run, if anything. Ranks that make an
/// offer make the same.
std::optional<Algorithm> zero_copy_algorithm(const FusedNorm& norm, const FusedKernelPlan& plan,
                                             const GpuTopology& topology, Choice forced,
                                             bool is_captured);

}  // namespace allfold::plan

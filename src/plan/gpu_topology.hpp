// The facts from which a call on GPUs is planned.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "allfold/options.hpp"
#include "core/signature.hpp"
#include "core/tuning.hpp"
#include "plan/gpu_geometry.hpp"
#include "util/math.hpp"

namespace allfold::plan {

/// Those that NVLS can add in the contract's accumulator. It would add float8 in float16.
inline constexpr std::array nvls_types{DataType::float16, DataType::bfloat16, DataType::float32,
                                       DataType::float64};

using TypeSet = std::uint32_t;
constexpr TypeSet set_of(DataType type) { return TypeSet{1} << static_cast<unsigned>(type); }
inline constexpr TypeSet all_nvls_types = [] {
  TypeSet set = 0;
  for (const DataType type : nvls_types) set |= set_of(type);
  return set;
}();

/// A launch has room for the addresses of this many.
inline constexpr int most_zero_copy_ranks = 16;

/// Between GPUs, in the buffer's bytes: the crossover that torchtitan publishes for 8 H100s.
inline constexpr std::size_t multi_gpu_one_shot_limit = std::size_t{128} << 10U;

constexpr bool uses_packets(Protocol protocol) {
  return protocol == Protocol::ll || protocol == Protocol::ll128;
}

// The kernels have faster code for these two. Others would lengthen the build more than they are
// used. NVLS needs such a number of ranks too.
constexpr bool is_common_rank_count(int ranks) { return ranks == 2 || ranks == 4 || ranks == 8; }
constexpr bool is_common_reduction(DataType type, Op op) {
  return is_floating(type) && type != DataType::float64 && (op == Op::sum || op == Op::avg);
}

constexpr bool is_multimem(Algorithm algorithm) {
  return algorithm == Algorithm::multimem_one_shot || algorithm == Algorithm::multimem_two_shot;
}

/// Whether each rank reduces only a slice.
constexpr bool is_sliced(Algorithm algorithm) {
  return algorithm == Algorithm::two_shot || algorithm == Algorithm::general ||
         algorithm == Algorithm::multimem_two_shot;
}

/// Whole cache lines once that wastes little, and whole vectors always.
inline std::size_t in_whole_lines(std::size_t bytes) {
  return round_up(bytes, bytes > 1024 ? 128 : 16);
}

inline std::size_t slice_of(std::size_t bytes, int ranks) {
  return in_whole_lines(divide_up(bytes, ranks));
}

struct GpuTopology {
  int ranks = 1;
  /// Whether every rank's kernels can reach every rank's buffers.
  bool shared_addresses = false;
  /// Whether some ranks share a process and a GPU, and so a launch.
  bool shares_launches = false;
  /// Whether a rank may offer its buffers, which the others must map if they cannot reach them.
  bool can_zero_copy = false;
  /// Whether some ranks are time-sliced processes on one GPU.
  bool time_sliced = false;
  bool separate_gpus = false;
  bool relaxed = false;
  /// The types for which the ranks have multicast that has passed its self-test.
  TypeSet multicast = 0;

  /// What the scratch memory has room for (gpu_geometry.hpp).
  int channels = 1;
  std::size_t slot_bytes = 0;
  std::size_t piece_bytes = 0;
  std::size_t packet_bytes = 0;
  int queues = 1;
  std::size_t queue_bytes = 0;
  /// In LL128 lines; 0 where they could be torn.
  std::size_t ll128_bytes = 0;

  Thresholds thresholds{};

  [[nodiscard]] std::size_t peers() const { return std::max(ranks - 1, 1); }
  [[nodiscard]] std::size_t slice_of(std::size_t bytes) const {
    return plan::slice_of(bytes, ranks);
  }
};

struct GpuCall {
  CallKind kind = CallKind::all_reduce;
  /// The longest piece that one rank has for another.
  std::size_t bytes = 0;
  DataType type = DataType::float32;
  Op op = Op::sum;
};

/// Whether a collective can stay in registers as whole vectors, one from each rank. Those loops
/// take an average by an exact multiplication.
constexpr bool has_vector_loop(const GpuCall& call, int ranks) {
  if (ranks < 2 || ranks > register_ranks) return false;
  if (!is_among_all(call.kind) || call.bytes % vector_bytes != 0) return false;
  if (!is_reduction(call.kind)) return true;
  return is_common_reduction(call.type, call.op) &&
         (call.op == Op::sum || is_common_rank_count(ranks));
}

/// The zero-copy kernel has no such loop for float8 sums.
constexpr bool has_zero_copy_loop(const GpuCall& call, int ranks) {
  return has_vector_loop(call, ranks) && (!is_reduction(call.kind) || size_of(call.type) > 1);
}

}  // namespace allfold::plan

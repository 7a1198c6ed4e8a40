#include "plan/gpu_selector.hpp"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "allfold/error.hpp"
#include "util/text.hpp"

namespace allfold::plan {
namespace {

constexpr std::size_t kib = 1024;
constexpr std::size_t mib = kib * kib;

// Crossovers measured on one H200, in the bytes that a rank receives in a hop.
constexpr std::size_t packet_limit = 400 * kib;
constexpr std::size_t staged_one_shot_limit = 4 * mib;

// An estimate, in the same bytes. Over NVLink, twice this takes about as long as a hop's latency.
// On one GPU LL128 lines measure no faster than LL packets.
constexpr std::size_t nvlink_ll_limit = 128 * kib;

// Between GPUs, in the buffer's bytes: the crossovers that torchtitan publishes for 8 H100s.
/// It suits one GPU too.
constexpr std::size_t two_shot_limit = 16 * mib;
constexpr std::size_t multimem_one_shot_limit = 64 * kib;
constexpr std::size_t multimem_two_shot_limit = 32 * mib;

/// On one GPU, zero-copy beats the fixed-rank LL kernel if a rank would receive this much. It beats
/// the other kernels for packets at any size.
constexpr std::size_t least_replayed_zero_copy = 144 * kib;
/// What a block keeps of each of two ranks in its registers.
constexpr std::size_t most_whole_sum_chunk = 16 * kib;

/// The LL kernels' offsets have 32 bits.
constexpr std::size_t longest_ll_piece = (std::size_t{1} << 31U) / register_ranks;

template <class Enum>
using Reasoned = std::pair<Enum, Reason>;

Reason because(const char* rule, std::size_t limit) { return {rule, Threshold{limit}}; }

/// A file that has only `ll_up_to` says where `simple` starts.
std::size_t most_in_ll128(const GpuTopology& topology) {
  const Thresholds& thresholds = topology.thresholds;
  if (topology.ll128_bytes == 0) return 0;
  return thresholds.ll128_up_to.value_or(
      thresholds.ll_up_to.is_set() || !topology.separate_gpus
          ? 0
          : std::min(packet_limit / topology.peers(), topology.channels * topology.ll128_bytes));
}

std::size_t most_in_packets(const GpuTopology& topology) {
  return std::max(most_in_ll(topology), most_in_ll128(topology));
}

bool may_go_direct(const GpuCall& call, const GpuTopology& topology) {
  const std::size_t least = topology.thresholds.direct_from.value_or(0);
  // The size of an uneven all-to-all is a local fact.
  return topology.shared_addresses &&
         (has_pairwise_counts(call.kind) ? least != Threshold::unlimited : call.bytes >= least);
}

bool allows_staging(Protocol forced) {
  return forced == Protocol::automatic || forced == Protocol::simple;
}

std::pair<std::size_t, std::size_t> multimem_limits(const Thresholds& thresholds) {
  return {thresholds.multimem_one_shot_up_to.value_or(multimem_one_shot_limit),
          thresholds.multimem_two_shot_up_to.value_or(multimem_two_shot_limit)};
}

/// What keeps multimem from serving, or else null.
const char* multimem_obstacle(const GpuCall& call, const GpuTopology& topology, Choice forced) {
  if (!topology.relaxed) return "the communicator is not in relaxed mode";
  if (!is_common_rank_count(topology.ranks)) return "the ranks are not 2, 4 or 8";
  if (topology.multicast == 0) return "the GPUs have no working multicast";
  if (call.op != Op::sum) return "the operator is not sum";
  if ((all_nvls_types & set_of(call.type)) == 0)
    return "the type is not float16, bfloat16, float32 or float64";
  if ((topology.multicast & set_of(call.type)) == 0)
    return "NVLS failed its self-test for this type";
  if (call.bytes % (std::size_t{16} * topology.ranks) != 0)
    return "the size is no multiple of 16 bytes for each rank";
  if (is_multimem(forced.algorithm)) return nullptr;
  if (forced.algorithm != Algorithm::automatic || !allows_staging(forced.protocol))
    return "another choice is forced";
  const auto [one_shot, two_shot] = multimem_limits(topology.thresholds);
  return call.bytes > std::max(one_shot, two_shot) ? "beyond multimem_two_shot_up_to" : nullptr;
}

Reasoned<Algorithm> nvls_algorithm(std::size_t bytes, const Thresholds& thresholds) {
  const auto [one_shot, two_shot] = multimem_limits(thresholds);
  if (bytes <= one_shot)
    return {Algorithm::multimem_one_shot, because("within multimem_one_shot_up_to", one_shot)};
  return {Algorithm::multimem_two_shot, because("within multimem_two_shot_up_to", two_shot)};
}

Reasoned<Algorithm> one_shot_up_to(std::size_t bytes, std::size_t most) {
  if (bytes <= most) return {Algorithm::one_shot, because("within one_shot_up_to", most)};
  return {Algorithm::two_shot, because("beyond one_shot_up_to", most)};
}

Reasoned<Algorithm> one_shot_or_two(const GpuCall& call, const GpuTopology& topology) {
  if (const Threshold most = topology.thresholds.one_shot_up_to; most.is_set())
    return one_shot_up_to(call.bytes, most.value_or(0));
  if (topology.time_sliced) {
    return {Algorithm::one_shot,
            {"between time-sliced processes, a hop costs more than any reading"}};
  }
  if (topology.separate_gpus) return one_shot_up_to(call.bytes, multi_gpu_one_shot_limit);
  const std::size_t packets = most_in_packets(topology);
  if (call.bytes <= packets) return {Algorithm::one_shot, {"packets carry the whole buffer"}};
  if (topology.slice_of(call.bytes) <= packets)
    return {Algorithm::two_shot, {"packets carry a slice, but not the whole buffer"}};
  if (may_go_direct(call, topology))
    return {Algorithm::two_shot, {"in place it reads each input only once"}};
  return one_shot_up_to(call.bytes, most_in_staged_one_shot(topology));
}

Reasoned<Algorithm> choose_algorithm(const GpuCall& call, const GpuTopology& topology,
                                     Choice forced, bool nvls_can_add) {
  if (!has_slices(call.kind))
    return {Algorithm::one_shot, {"only all_reduce and reduce have other algorithms"}};
  if (forced.algorithm != Algorithm::automatic) return {forced.algorithm, {"forced"}};
  if (forced.protocol == Protocol::direct)
    return {Algorithm::two_shot, {"in place it reads each input only once"}};
  if (uses_packets(forced.protocol)) return one_shot_or_two(call, topology);
  if (nvls_can_add) return nvls_algorithm(call.bytes, topology.thresholds);
  const Reasoned<Algorithm> verdict = one_shot_or_two(call, topology);
  const std::size_t most = topology.thresholds.two_shot_up_to.value_or(
      topology.shared_addresses ? Threshold::unlimited : two_shot_limit);
  if (verdict.first == Algorithm::one_shot || call.bytes <= most) return verdict;
  return {Algorithm::general, because("beyond two_shot_up_to", most)};
}

bool is_always_staged(Algorithm algorithm) {
  return algorithm == Algorithm::general || is_multimem(algorithm);
}

Reasoned<Protocol> choose_protocol(const GpuCall& call, const GpuTopology& topology, Choice forced,
                                   Algorithm algorithm) {
  if (is_point_to_point(call.kind) || is_always_staged(algorithm))
    return {Protocol::simple, {"it has no other"}};
  if (forced.protocol != Protocol::automatic) return {forced.protocol, {"forced"}};
  if (topology.time_sliced) return {Protocol::simple, {"time-sliced processes must not poll"}};
  const std::size_t ll = most_in_ll(topology);
  const std::size_t ll128 = most_in_ll128(topology);
  const std::size_t span = is_sliced(algorithm) ? topology.slice_of(call.bytes) : call.bytes;
  // The size of an uneven all-to-all is a local fact.
  if (!has_pairwise_counts(call.kind)) {
    if (span <= ll) return {Protocol::ll, because("a peer's share is within ll_up_to", ll)};
    if (span <= ll128)
      return {Protocol::ll128, because("a peer's share is within ll128_up_to", ll128)};
  }
  if (may_go_direct(call, topology))
    return {Protocol::direct, {"the ranks can reach each other's buffers"}};
  if (ll128 > ll) return {Protocol::simple, because("a peer's share is beyond ll128_up_to", ll128)};
  return {Protocol::simple, because("a peer's share is beyond ll_up_to", ll)};
}

/// Whether `forced` leaves a call to kernels that use every rank's buffers, a slice each.
bool allows_direct(const GpuCall& call, Choice forced) {
  return (forced.protocol == Protocol::automatic || forced.protocol == Protocol::direct) &&
         !(has_slices(call.kind) &&
           (forced.algorithm == Algorithm::one_shot || forced.algorithm == Algorithm::general));
}

/// One hop of packets beats the two of zero-copy between GPUs, and in eager calls, which must ask
/// the driver about their buffers. Packets or one hop also win where a tuning file asks for them,
/// or the crossovers between GPUs do.
bool is_worth_zero_copy(const GpuCall& call, const GpuTopology& topology, LaunchFacts facts,
                        Choice agreed) {
  const Thresholds& thresholds = topology.thresholds;
  if (call.bytes < thresholds.direct_from.value_or(0)) return false;
  if (thresholds.lend_from.is_set()) return call.bytes >= thresholds.lend_from.value_or(0);
  const bool one_shot = agreed.algorithm == Algorithm::one_shot;
  if (uses_packets(agreed.protocol)) {
    if (thresholds.ll_up_to.is_set() || thresholds.ll128_up_to.is_set()) return false;
    return !one_shot ||
           (facts.is_captured && facts.is_aligned && !topology.separate_gpus &&
            !thresholds.one_shot_up_to.is_set() && has_zero_copy_loop(call, topology.ranks) &&
            (!has_slices(call.kind) || call.bytes * topology.peers() >= least_replayed_zero_copy));
  }
  return !(has_slices(call.kind) && one_shot &&
           (thresholds.one_shot_up_to.is_set() || topology.separate_gpus));
}

/// What the ranks agree on, for a kernel on each.
GpuSelection select_protocol(const GpuCall& call, const GpuTopology& topology, Choice forced) {
  const char* obstacle = multimem_obstacle(call, topology, forced);
  const bool overruled = obstacle != nullptr && is_multimem(forced.algorithm);
  if (overruled) forced.algorithm = Algorithm::automatic;
  const auto [algorithm, algorithm_reason] =
      choose_algorithm(call, topology, forced, obstacle == nullptr);
  const auto [protocol, protocol_reason] = choose_protocol(call, topology, forced, algorithm);
  return {.choice = {algorithm, protocol},
          .plan = plan_gpu(call, topology, {algorithm, protocol}),
          .algorithm_reason = algorithm_reason,
          .protocol_reason = protocol_reason,
          .no_multimem =
              has_slices(call.kind) && (topology.separate_gpus || overruled) ? obstacle : nullptr};
}

/// The single-launch and zero-copy kernels count as this.
Choice direct_choice(CallKind kind) {
  return {has_slices(kind) ? Algorithm::two_shot : Algorithm::one_shot, Protocol::direct};
}

/// In place, an all-to-all's results would land on pieces that peers have yet to read.
bool needs_staging(const GpuCall& call, LaunchFacts facts) {
  return facts.in_place && copies_over_input_in_place(call.kind);
}

bool takes_single_launch(const GpuCall& call, const GpuTopology& topology, Choice forced,
                         LaunchFacts facts) {
  if (!facts.has_all_ranks) return false;
  if (topology.ranks == 1) return true;
  return topology.shared_addresses && !needs_staging(call, facts) && allows_direct(call, forced) &&
         (forced.protocol == Protocol::direct || may_go_direct(call, topology));
}

GpuSelection select_single_launch(const GpuCall& call, const GpuTopology& topology, Choice forced) {
  // With one rank, every operator but the pre-multiplied sum copies the bits.
  const bool reduces = is_reduction(call.kind) && (topology.ranks > 1 || call.op == Op::premul_sum);
  const GpuKernel kernel =
      reduces ? GpuKernel::single_launch_reduce : GpuKernel::single_launch_copy;
  const bool overruled = is_multimem(forced.algorithm) && has_slices(call.kind);
  return {.kernel = kernel,
          .fallback = kernel,
          .choice = direct_choice(call.kind),
          .kernel_reason = "one launch has the calls of all ranks",
          .algorithm_reason = {"one kernel does the work of all ranks"},
          .protocol_reason = {"the ranks can reach each other's buffers"},
          .no_multimem = overruled ? multimem_obstacle(call, topology, forced) : nullptr};
}

/// `agreed` is what the call takes otherwise.
bool takes_zero_copy(const GpuCall& call, const GpuTopology& topology, Choice forced,
                     LaunchFacts facts, Choice agreed) {
  if (!facts.is_alone || !facts.is_registered || !topology.can_zero_copy) return false;
  if (call.bytes == 0 || !moves_data(call.kind) || is_uneven(call.kind)) return false;
  if (needs_staging(call, facts) || !allows_direct(call, forced) || is_multimem(agreed.algorithm))
    return false;
  return forced.protocol == Protocol::direct || is_worth_zero_copy(call, topology, facts, agreed);
}

/// Whether, in the zero-copy kernel, both of two ranks reduce the whole buffer. They must agree on
/// that, so it depends on no `LaunchFacts`.
bool sums_whole_buffer(const GpuCall& call, const GpuTopology& topology, Choice forced,
                       const GpuPlan& plan) {
  return topology.ranks == 2 && !topology.separate_gpus && forced == Choice{} &&
         has_slices(call.kind) && has_zero_copy_loop(call, topology.ranks) &&
         call.bytes <= std::min(plan.channels * most_whole_sum_chunk,
                                topology.thresholds.one_shot_up_to.value_or(Threshold::unlimited));
}

/// These three kernels send the same bytes for one plan, so each rank may choose for itself.
std::pair<GpuKernel, const char*> choose_kernel(const GpuCall& call, const GpuTopology& topology,
                                                LaunchFacts facts, const GpuPlan& plan) {
  using enum GpuKernel;
  if (!facts.is_alone) return {generic, "the launch has several calls"};
  if (!uses_packets(plan.choice.protocol)) return {generic, "the protocol is not ll or ll128"};
  if (topology.time_sliced) return {generic, "a time-sliced kernel must end at each hop"};
  if (topology.ranks > register_ranks) return {generic, "there are more than 8 ranks"};
  if (is_uneven(call.kind)) return {generic, "the pieces are uneven"};
  if (call.bytes > longest_ll_piece) return {generic, "a piece is longer than 256 MiB"};
  if (is_reduction(call.kind) && !is_common_reduction(call.type, call.op))
    return {generic, "the LL kernels only sum or average floats of up to 32 bits"};

  if (call.kind == CallKind::barrier && plan.choice.protocol == Protocol::ll && topology.ranks > 1)
    return {fixed_rank_ll, "a lone barrier is one hop of LL packets"};

  // A thread loads or stores a vector for each rank with no branch between them, so each must be
  // whole. The exception is a one-shot reduction of the whole buffer, which has only one.
  const bool has_one_vector = has_slices(call.kind) && plan.choice.algorithm == Algorithm::one_shot;
  if (!has_one_vector && (!facts.is_aligned || call.bytes % vector_bytes != 0))
    return {generic, "a buffer's address or size is no multiple of 16 bytes"};
  GpuCall in_whole_vectors = call;
  in_whole_vectors.bytes = round_up(call.bytes, vector_bytes);
  if (has_one_vector && plan.choice.protocol == Protocol::ll && plan.hops == 1 &&
      has_vector_loop(in_whole_vectors, topology.ranks)) {
    return {fixed_rank_ll, "a lone sum in one hop of LL packets"};
  }
  return {ll, "a lone collective in packets"};
}

std::string format_reason(const Reason& reason) {
  if (!reason.limit.is_set()) return reason.rule;
  const std::size_t limit = reason.limit.value_or(0);
  return concat(reason.rule, " (", limit == Threshold::unlimited ? "always" : format_bytes(limit),
                ")");
}

}  // namespace

/// Packets need no fence, but take twice the bytes, and pay only while one round holds them all.
std::size_t most_in_ll(const GpuTopology& topology) {
  const std::size_t limit =
      topology.separate_gpus && topology.ll128_bytes != 0 ? nvlink_ll_limit : packet_limit;
  return topology.thresholds.ll_up_to.value_or(
      std::min(limit / topology.peers(), topology.channels * topology.packet_bytes));
}

std::size_t most_in_staged_one_shot(const GpuTopology& topology) {
  return topology.thresholds.one_shot_up_to.value_or(
      topology.time_sliced     ? Threshold::unlimited
      : topology.separate_gpus ? multi_gpu_one_shot_limit
                               : staged_one_shot_limit / topology.peers());
}

std::string_view name(GpuKernel kernel) {
  constexpr std::array names{"generic",
                             "ll",
                             "fixed_rank_ll",
                             "zero_copy",
                             "parts",
                             "fixed_rank_parts",
                             "single_launch_reduce",
                             "single_launch_copy"};
  return names.at(static_cast<std::size_t>(kernel));
}

int GpuSelection::hops() const {
  if (is_single_launch(kernel)) return 0;
  // On the callers' buffers, one hop opens the call and one closes it.
  return choice.protocol == Protocol::direct ? 2 : plan.hops;
}

std::string GpuSelection::explain() const {
  return concat(choice.algorithm, ": ", format_reason(algorithm_reason), "; ", choice.protocol,
                ": ", format_reason(protocol_reason),
                no_multimem != nullptr ? concat("; no multimem: ", no_multimem) : "");
}

void check_forced(const GpuTopology& topology, Choice forced) {
  if (forced.protocol == Protocol::direct && !topology.shared_addresses) {
    throw InvalidArgumentError(
        "protocol is direct, which on GPUs needs all ranks in one process and on one GPU");
  }
  if (forced.protocol == Protocol::ll128 && topology.ll128_bytes == 0) {
    throw InvalidArgumentError(
        "protocol is ll128, which needs at most 32 ranks, on one GPU or on GPUs joined by NVLink");
  }
  if (is_always_staged(forced.algorithm) && !allows_staging(forced.protocol)) {
    throw InvalidArgumentError(concat("protocol is ", forced.protocol, ", but algorithm ",
                                      forced.algorithm, " has only simple"));
  }
}

GpuSelection select_gpu(const GpuCall& call, const GpuTopology& topology, Choice forced,
                        LaunchFacts facts) {
  if (takes_single_launch(call, topology, forced, facts))
    return select_single_launch(call, topology, forced);

  GpuSelection selection = select_protocol(call, topology, forced);
  std::tie(selection.kernel, selection.kernel_reason) =
      choose_kernel(call, topology, facts, selection.plan);
  selection.fallback = selection.kernel;
  if (!takes_zero_copy(call, topology, forced, facts, selection.choice)) return selection;
  const bool sums_whole = sums_whole_buffer(call, topology, forced, selection.plan);
  if (sums_whole && !facts.is_aligned) return selection;

  selection.kernel = GpuKernel::zero_copy;
  selection.kernel_reason = "a lone collective on buffers that peers can use in place";
  selection.choice = direct_choice(call.kind);
  if (sums_whole) {
    selection.choice.algorithm = Algorithm::one_shot;
    selection.algorithm_reason = {"on two ranks it saves a fence"};
  } else if (has_slices(call.kind)) {
    selection.algorithm_reason = {"in place it reads each input only once"};
  }
  selection.protocol_reason = {forced.protocol == Protocol::direct ? "forced"
                               : topology.shared_addresses
                                   ? "the ranks can reach each other's buffers"
                                   : "every rank has registered its buffers"};
  return selection;
}

Algorithm beyond_gpus(Algorithm forced) {
  if (is_multimem(forced)) return Algorithm::automatic;
  // There two-shot is pipelined already.
  return forced == Algorithm::general ? Algorithm::two_shot : forced;
}

Protocol beyond_gpus(Protocol forced) { return forced == Protocol::ll128 ? Protocol::ll : forced; }

}  // namespace allfold::plan

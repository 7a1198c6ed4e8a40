#include "plan/gpu_selector.hpp"

#include <algorithm>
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
constexpr std::size_t multi_gpu_one_shot_limit = 128 * kib;
/// It suits one GPU too.
constexpr std::size_t two_shot_limit = 16 * mib;
constexpr std::size_t multimem_one_shot_limit = 64 * kib;
constexpr std::size_t multimem_two_shot_limit = 32 * mib;

template <class Enum>
struct Reasoned {
  Enum value;
  Reason reason;
};

Reason because(const char* rule, std::size_t limit) { return {rule, Threshold{limit}}; }

/// Packets need no fence, but take twice the bytes, and pay only while one round holds them all.
std::size_t most_in_ll(const GpuTopology& topology) {
  const std::size_t limit =
      topology.separate_gpus && topology.ll128_bytes != 0 ? nvlink_ll_limit : packet_limit;
  return topology.thresholds.ll_up_to.value_or(
      std::min(limit / topology.peers(), topology.channels * topology.packet_bytes));
}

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
  if (!suits_nvls(topology.ranks)) return "the ranks are not 2, 4 or 8";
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
  return one_shot_up_to(call.bytes, staged_one_shot_limit / topology.peers());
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
  if (verdict.value == Algorithm::one_shot || call.bytes <= most) return verdict;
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

/// One hop of packets beats the two of zero-copy. And where a file asks for packets or for one hop,
/// or the crossovers between GPUs do, they get that.
bool is_worth_zero_copy(const GpuCall& call, const GpuTopology& topology, Choice usual) {
  const Thresholds& thresholds = topology.thresholds;
  if (call.bytes < thresholds.direct_from.value_or(0)) return false;
  if (thresholds.lend_from.is_set()) return call.bytes >= thresholds.lend_from.value_or(0);
  const bool one_shot = usual.algorithm == Algorithm::one_shot;
  if (uses_packets(usual.protocol))
    return !one_shot && !thresholds.ll_up_to.is_set() && !thresholds.ll128_up_to.is_set();
  return !(has_slices(call.kind) && one_shot &&
           (thresholds.one_shot_up_to.is_set() || topology.separate_gpus));
}

bool has_even_pieces(CallKind kind) { return moves_data(kind) && !is_uneven(kind); }

std::string format_reason(const Reason& reason) {
  if (!reason.limit.is_set()) return reason.rule;
  const std::size_t limit = reason.limit.value_or(0);
  return concat(reason.rule, " (", limit == Threshold::unlimited ? "always" : format_bytes(limit),
                ")");
}

}  // namespace

std::string Selection::explain() const {
  return concat(choice.algorithm, ": ", format_reason(algorithm), "; ", choice.protocol, ": ",
                format_reason(protocol),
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

Selection select_gpu(const GpuCall& call, const GpuTopology& topology, Choice forced) {
  const char* obstacle = multimem_obstacle(call, topology, forced);
  const bool overruled = obstacle != nullptr && is_multimem(forced.algorithm);
  if (overruled) forced.algorithm = Algorithm::automatic;
  const auto algorithm = choose_algorithm(call, topology, forced, obstacle == nullptr);
  const auto protocol = choose_protocol(call, topology, forced, algorithm.value);
  return {{algorithm.value, protocol.value},
          algorithm.reason,
          protocol.reason,
          has_slices(call.kind) && (topology.separate_gpus || overruled) ? obstacle : nullptr};
}

std::optional<Selection> select_single_launch(const GpuCall& call, const GpuTopology& topology,
                                              Choice forced) {
  if (!allows_direct(call, forced) ||
      (forced.protocol == Protocol::automatic && !may_go_direct(call, topology))) {
    return std::nullopt;
  }
  return Selection{
      direct_choice(call.kind),
      {"one kernel does the work of all ranks"},
      {"the ranks can reach each other's buffers"},
      is_multimem(forced.algorithm) ? select_gpu(call, topology, forced).no_multimem : nullptr};
}

std::optional<Selection> select_zero_copy(const GpuCall& call, const GpuTopology& topology,
                                          Choice forced) {
  if (!topology.can_zero_copy || call.bytes == 0 || !has_even_pieces(call.kind) ||
      !allows_direct(call, forced)) {
    return std::nullopt;
  }
  const Selection usual = select_gpu(call, topology, forced);
  if (is_multimem(usual.choice.algorithm)) return std::nullopt;
  Selection zero_copy{
      direct_choice(call.kind),
      has_slices(call.kind) ? Reason{"in place it reads each input only once"} : usual.algorithm,
      {"forced"},
      usual.no_multimem};
  if (forced.protocol == Protocol::direct) return zero_copy;
  if (!is_worth_zero_copy(call, topology, usual.choice)) return std::nullopt;
  zero_copy.protocol = {topology.shared_addresses ? "the ranks can reach each other's buffers"
                                                  : "every rank has registered its buffers"};
  return zero_copy;
}

Choice direct_choice(CallKind kind) {
  return {has_slices(kind) ? Algorithm::two_shot : Algorithm::one_shot, Protocol::direct};
}

Algorithm beyond_gpus(Algorithm forced) {
  if (is_multimem(forced)) return Algorithm::automatic;
  // There two-shot is pipelined already.
  return forced == Algorithm::general ? Algorithm::two_shot : forced;
}

Protocol beyond_gpus(Protocol forced) { return forced == Protocol::ll128 ? Protocol::ll : forced; }

}  // namespace allfold::plan

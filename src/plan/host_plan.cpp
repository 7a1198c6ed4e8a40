#include "plan/host_plan.hpp"

namespace allfold::plan {
namespace {

constexpr std::size_t kib = 1024;
constexpr std::size_t most_for_ll = 1 * kib;
/// Lending costs a closing round, which a saved copy must pay for.
constexpr std::size_t least_to_lend = 16 * kib;
constexpr std::size_t least_to_lend_when_crowded = 64 * kib;

/// One-shot saves a round, but every rank reads all of every input.
std::size_t most_for_one_shot(const HostTopology& topology) {
  if (topology.ranks <= 2) return 16 * kib;
  return (topology.crowded ? 96 * kib : 8 * kib) / (topology.ranks - 1);
}

Algorithm choose_algorithm(CallKind kind, std::size_t bytes, const HostTopology& topology) {
  if (kind != CallKind::all_reduce && kind != CallKind::reduce) return Algorithm::one_shot;
  if (topology.forced.algorithm != Algorithm::automatic) return topology.forced.algorithm;
  if (topology.forced.protocol == Protocol::ll || topology.ranks == 1) return Algorithm::one_shot;
  const std::size_t most = topology.thresholds.one_shot_up_to.value_or(most_for_one_shot(topology));
  return bytes <= most ? Algorithm::one_shot : Algorithm::two_shot;
}

bool is_worth_lending(std::size_t bytes, const HostTopology& topology) {
  if (topology.forced.protocol != Protocol::automatic)
    return topology.forced.protocol == Protocol::direct;
  return bytes >= topology.thresholds.direct_from.value_or(
                      topology.crowded ? least_to_lend_when_crowded : least_to_lend);
}

}  // namespace

HostPlan plan_on_host(CallKind kind, std::size_t bytes, const HostTopology& topology) {
  const Algorithm algorithm = choose_algorithm(kind, bytes, topology);
  const bool two_shot = algorithm == Algorithm::two_shot;
  const std::size_t parts = two_shot || is_addressed(kind) ? topology.ranks : 1;
  const Protocol forced = topology.forced.protocol;

  constexpr std::size_t widest_element = 8;
  const std::size_t packed = round_up(bytes, widest_element);
  const bool wants_ll = forced == Protocol::automatic
                            ? packed * parts <= topology.thresholds.ll_up_to.value_or(most_for_ll)
                            : forced == Protocol::ll;
  if (wants_ll && !two_shot && !is_uneven(kind)) {
    if (packed * parts <= host_ll_capacity) return {{algorithm, Protocol::ll}, packed};
    const std::size_t step = round_down(host_ll_capacity / parts, widest_element);
    if (step > 0) return {{algorithm, Protocol::ll}, step};
  }

  const std::size_t part =
      parts > 1 ? host_mailbox_bytes(topology.ranks) : host_slot_bytes(topology.ranks);
  if (kind == CallKind::all_to_all_uneven) bytes = host_slot_bytes(topology.ranks);
  const std::size_t transfer = two_shot ? divide_up(bytes, parts) : bytes;
  return {{algorithm, is_worth_lending(bytes, topology) ? Protocol::direct : Protocol::simple},
          std::min(part, round_up(transfer, cache_line))};
}

bool send_lends_on_host(std::size_t bytes, const HostTopology& topology) {
  // A lent send waits for its receive, where a staged one of modest size would not. So no
  // threshold lowers this: a program that ran might then deadlock.
  constexpr std::size_t least = 64 * kib;
  if (topology.forced.protocol != Protocol::automatic)
    return topology.forced.protocol == Protocol::direct;
  return bytes >= least && bytes >= topology.thresholds.direct_from.value_or(0);
}

}  // namespace allfold::plan

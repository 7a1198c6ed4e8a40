#include "plan/multihost_plan.hpp"

#include <algorithm>
#include <map>

#include "allfold/error.hpp"
#include "plan/schedule_builder.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::plan {
namespace {

constexpr std::size_t kib = 1024;

/// Doubling takes half the steps of halving, but sends everything in each. Two ranks have one step.
Algorithm choose_across_hosts(const Call& call, const MultihostTopology& topology) {
  if (!is_reduction(call.kind)) return Algorithm::one_shot;
  if (!has_slices(call.kind) || is_to_root(call.kind)) return Algorithm::two_shot;
  if (topology.forced != Algorithm::automatic) return topology.forced;
  const std::size_t most = topology.thresholds.one_shot_up_to.value_or(
      topology.hosts.ranks() == 2 ? 256 * kib : 16 * kib);
  return call.count * size_of(call.type) <= most ? Algorithm::one_shot : Algorithm::two_shot;
}

std::size_t chunk_bytes(CallKind kind, std::size_t ranks) {
  if (kind == CallKind::broadcast || is_point_to_point(kind)) return 1024 * kib;
  if (has_slices(kind)) return std::clamp(ranks * 128 * kib, 1024 * kib, 8192 * kib);
  return std::clamp(round_down(4096 * kib / ranks, kib), 4 * kib, 512 * kib);
}

std::size_t longest_piece(const Call& call) {
  if (!call.uneven) return call.count;
  std::size_t longest = 0;
  for (const auto* pieces : {&call.uneven->input, &call.uneven->output}) {
    for (const Extent& piece : *pieces) longest = std::max(longest, piece.count);
  }
  return longest;
}

void schedule_data(ScheduleBuilder& builder, Algorithm algorithm) {
  const CallKind kind = builder.call.kind;
  if (is_point_to_point(kind)) return schedule_message(builder);
  if (has_slices(kind))
    return algorithm == Algorithm::one_shot ? schedule_doubling(builder)
                                            : schedule_halving(builder);
  if (is_reduction(kind)) return schedule_reduce_scatter(builder);
  if (is_to_root(kind)) return schedule_gather(builder);
  if (is_from_root(kind))
    return scatters(kind) ? schedule_scatter(builder) : schedule_broadcast(builder);
  if (is_among_all(kind) && !scatters(kind)) return schedule_all_gather(builder);
  if (moves_data(kind)) schedule_direct(builder);
}

/// A rank that gets a collective's data must have heard, through others, from all. Data from every
/// rank sees to that, unless only the two ends of a piece can check its length.
bool needs_barrier(CallKind kind) {
  if (is_point_to_point(kind) || is_to_root(kind)) return false;
  return !is_among_all(kind) || has_pairwise_counts(kind);
}

}  // namespace

Hosts::Hosts(std::span<const std::uint64_t> keys) : run_ends_(keys.size()) {
  std::map<std::uint64_t, int> numbers;
  for (const std::uint64_t key : keys) {
    const auto [entry, is_new] = numbers.emplace(key, count());
    if (is_new) members_.emplace_back();
    members_[entry->second].push_back(ranks());
    host_of_.push_back(entry->second);
  }
  for (int rank = ranks() - 1; rank >= 0; --rank) {
    const bool runs_on = rank + 1 < ranks() && of(rank + 1) == of(rank);
    run_ends_[rank] = runs_on ? run_ends_[rank + 1] : rank + 1;
  }
}

void check_forced_across_hosts(Protocol forced) {
  if (forced == Protocol::automatic || forced == Protocol::simple) return;
  throw InvalidArgumentError(
      concat("protocol is ", forced, ", but ranks on several hosts have only simple"));
}

MultihostPlan plan_across_hosts(const Call& call, const MultihostTopology& topology) {
  const std::size_t step = chunk_bytes(call.kind, topology.hosts.ranks()) / size_of(call.type);
  return {choose_across_hosts(call, topology), step,
          std::max<std::size_t>(divide_up(longest_piece(call), step), 1)};
}

Schedule schedule_chunk(const Call& call, const MultihostTopology& topology,
                        const MultihostPlan& plan, int rank, std::size_t chunk) {
  ScheduleBuilder builder(call, topology, plan, rank, chunk);
  schedule_data(builder, plan.algorithm);
  if (chunk == 0 && needs_barrier(call.kind)) schedule_barrier(builder);
  return std::move(builder.schedule);
}

}  // namespace allfold::plan

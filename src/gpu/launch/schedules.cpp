#include "gpu/launch/schedules.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "core/fold.hpp"
#include "util/bytes.hpp"

namespace allfold::algorithms {

std::shared_ptr<const PlannedCall> Schedules::find(const Call& call) {
  constexpr std::size_t most_kept = 256;
  if (is_point_to_point(call.kind) && hosts().of(call.peer) == hosts().of(proxy_.rank))
    return nullptr;
  if (call.uneven) return std::make_shared<const PlannedCall>(plan(call));
  if (known_.size() == most_kept) known_.clear();
  auto& known = known_[{call.signature.word, call.signature.count, call.in_place ? 1U : 0U}];
  if (!known) known = std::make_shared<const PlannedCall>(plan(call));
  return known;
}

bool Schedules::suits_network_on_gpu(const Call& call, const plan::Schedule& schedule) const {
  const auto suits = [&](const plan::ScheduleOperation& operation) {
    if (!operation.is_transfer()) return true;
    const bool is_partial = schedule.refs[operation.first_ref].partial;
    const std::size_t width = size_of(is_partial ? partial_type(call.type, call.op) : call.type);
    const plan::Length& length = operation.length;
    const std::uint64_t last = length.stride == 0 ? 0 : length.total / length.stride;
    return std::ranges::all_of(
        std::array{length.in_chunk(0), length.in_chunk(last)},
        [&](std::size_t count) { return count == 0 || count * width > most_copied_bytes_; });
  };
  return proxy_.network_on_gpu != nullptr && std::ranges::all_of(schedule.operations, suits);
}

PlannedCall Schedules::plan(const Call& call) const {
  PlannedCall planned{};
  planned.plan = plan::plan_across_hosts(call, topology_);
  const plan::Schedule schedule = plan::schedule_call(call, topology_, planned.plan, proxy_.rank);
  planned.allows_zero_copy = schedule.allows_zero_copy;
  for (const plan::ScheduleOperation& operation : schedule.operations) {
    if (operation.blocks()) planned.waits.push_back(operation.kind);
  }

  std::vector<std::byte>& bytes = planned.program;
  Program program{};
  program.proxy = proxy_;
  program.chunks = planned.plan.chunks;
  program.step_bytes = planned.plan.step * size_of(call.type);
  program.operations = schedule.operations.size();
  program.waits = planned.waits.size();
  if (std::cmp_less_equal(program.chunks, planned.plan.lanes) && !has_pairwise_counts(call.kind)) {
    const auto last_wait = std::find_if(schedule.operations.rbegin(), schedule.operations.rend(),
                                        std::mem_fn(&plan::ScheduleOperation::blocks));
    program.early_start_at = schedule.operations.rend() - last_wait;
  }
  program.uses_network_on_gpu = suits_network_on_gpu(call, schedule);
  bytes.resize(sizeof program);
  put_items(bytes, schedule.operations);
  program.refs_at = bytes.size();
  put_items(bytes, schedule.refs);
  if (has_pairwise_counts(call.kind)) {
    program.members_at = bytes.size();
    for (const std::uint64_t member : hosts().members(hosts().of(proxy_.rank))) put(bytes, member);
  }
  std::memcpy(bytes.data(), &program, sizeof program);
  return planned;
}

void put_program(std::vector<std::byte>& payload, const PlannedCall& call, int first_slot,
                 bool is_alone, std::span<const std::byte* const> inputs) {
  const std::size_t start = payload.size();
  put_items(payload, call.program);
  put_items(payload, inputs);
  auto& program = *reinterpret_cast<Program*>(&payload[start]);
  program.first_slot = first_slot;
  if (!is_alone) program.early_start_at = 0;
  program.inputs_at = inputs.empty() ? 0 : call.program.size();
}

protocol::ProxyEndpoint proxy_endpoint(const plan::LaneLimits& limits, int rank, int ranks) {
  protocol::ProxyEndpoint proxy{};
  proxy.staging_bytes = limits.staging_bytes;
  proxy.scratch_bytes = limits.scratch_bytes;
  proxy.network_bytes = limits.network_bytes;
  proxy.message_bytes = limits.message_bytes;
  proxy.lanes = limits.lanes;
  proxy.connections = limits.connections;
  proxy.rank = rank;
  proxy.ranks = ranks;
  return proxy;
}

}  // namespace allfold::algorithms

#include "gpu/launch/schedules.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/fold.hpp"
#include "util/bytes.hpp"
#include "util/math.hpp"

namespace allfold::algorithms {
namespace {

/// A schedule's operations as a program's steps and buffers.
class StepList {
 public:
  /// `own_index` is the rank's number on its host.
  StepList(const Call& call, const plan::Schedule& schedule, int own_index,
           std::uint32_t most_transfers) {
    std::uint8_t hops = 0;
    bool is_step_over = true;
    for (const plan::ScheduleOperation& operation : schedule.operations) {
      const StepKind kind = kind_of(operation);
      const std::uint32_t most_buffers = kind == StepKind::copies      ? 2 * protocol::max_ranks
                                         : kind == StepKind::transfers ? most_transfers
                                                                       : 0;
      if (is_step_over || steps.back().kind != kind || steps.back().buffers >= most_buffers)
        steps.push_back({static_cast<std::uint32_t>(buffers.size()), 0, 0, kind, hops});
      for (const plan::BufferRef& ref :
           std::span{schedule.refs}.subspan(operation.first_ref, operation.refs)) {
        const bool is_own = ref.buffer == plan::BufferKind::staging;
        ProgramBuffer& buffer = buffers.emplace_back();
        buffer.length = operation.length;
        buffer.offset = ref.offset;
        buffer.staged_at = ref.buffer == plan::BufferKind::offered ? ref.staged_at : ref.offset;
        buffer.rank = operation.is_transfer() ? operation.peer : is_own ? own_index : ref.owner;
        buffer.kind = is_own ? plan::BufferKind::staged : ref.buffer;
        buffer.hop = is_own ? hops + 1 : hops;
        buffer.width = plan::width_of(ref.content, call);
        buffer.partial = ref.is_partial();
        buffer.is_offer = operation.kind == plan::OperationKind::offer;
        buffer.is_sent = operation.kind == plan::OperationKind::send;
        ++steps.back().buffers;
        steps.back().longest =
            std::max(steps.back().longest, operation.length.in_chunk(0) * buffer.width);
      }
      is_step_over = operation.is_copy() && operation.is_awaited;
      hops += kind == StepKind::hop ? 1 : 0;
    }
  }

  /// Whether every transfer, in every chunk, is empty or longer than `bytes`.
  [[nodiscard]] bool transfers_exceed(std::size_t bytes) const {
    const auto exceeds = [&](const ProgramBuffer& buffer) {
      const plan::Length& length = buffer.length;
      const std::uint64_t last = length.stride == 0 ? 0 : length.total / length.stride;
      return std::ranges::all_of(
          std::array{length.in_chunk(0), length.in_chunk(last)},
          [&](std::size_t count) { return count == 0 || count * buffer.width > bytes; });
    };
    return std::ranges::all_of(steps, [&](const ProgramStep& step) {
      return step.kind != StepKind::transfers ||
             std::ranges::all_of(std::span{buffers}.subspan(step.first_buffer, step.buffers),
                                 exceeds);
    });
  }

  std::vector<ProgramStep> steps;
  std::vector<ProgramBuffer> buffers;

 private:
  static StepKind kind_of(const plan::ScheduleOperation& operation) {
    if (operation.is_copy()) return StepKind::copies;
    if (operation.is_transfer()) return StepKind::transfers;
    if (operation.kind == plan::OperationKind::fold) return StepKind::fold;
    return operation.kind == plan::OperationKind::hop ? StepKind::hop : StepKind::wait;
  }
};

}  // namespace

std::shared_ptr<const PlannedProgram> Schedules::find(const Call& call) {
  constexpr std::size_t most_kept = 256;
  if (is_point_to_point(call.kind) && hosts().of(call.peer) == hosts().of(proxy_.rank))
    return nullptr;
  if (call.uneven) return std::make_shared<const PlannedProgram>(plan(call));
  if (known_.size() == most_kept) known_.clear();
  auto& known = known_[call.schedule_key()];
  if (!known) known = std::make_shared<const PlannedProgram>(plan(call));
  return known;
}

PlannedProgram Schedules::plan(const Call& call) const {
  PlannedProgram planned{};
  planned.plan = plan::plan_across_hosts(call, topology_);
  const plan::Schedule schedule = plan::schedule_call(call, topology_, planned.plan, proxy_.rank);
  planned.allows_zero_copy = schedule.allows_zero_copy;
  const StepList list(call, schedule, hosts().index_of(proxy_.rank),
                      std::min(proxy_.queue_entries / 2, ProgramWorkspace::most_placed));

  Program program{};
  program.proxy = proxy_;
  program.chunks = planned.plan.chunks;
  program.step_bytes = planned.plan.step * size_of(call.type);
  program.leaves = call.fold_rule(proxy_.ranks).leaves;
  program.result_type = call.output_type();
  program.steps = list.steps.size();
  program.buffers = list.buffers.size();
  const bool has_one_round =
      std::cmp_less_equal(program.chunks, planned.plan.lanes) && !has_pairwise_counts(call.kind);
  for (std::uint32_t at = 0; at < program.steps; ++at) {
    if (!list.steps[at].blocks()) continue;
    planned.waits.push_back(list.steps[at].kind);
    if (has_one_round) program.early_start_at = at + 1;
  }
  program.waits = planned.waits.size();
  program.uses_network_on_gpu =
      proxy_.network_on_gpu != nullptr && list.transfers_exceed(most_copied_bytes_);

  std::vector<std::byte>& bytes = planned.program;
  bytes.resize(sizeof program);
  put_items(bytes, list.steps);
  program.buffers_at = bytes.size();
  put_items(bytes, list.buffers);
  if (has_pairwise_counts(call.kind)) {
    program.members_at = bytes.size();
    for (const std::uint64_t member : hosts().members(hosts().of(proxy_.rank))) put(bytes, member);
  }
  std::memcpy(bytes.data(), &program, sizeof program);
  return planned;
}

std::size_t put_program(std::vector<std::byte>& payload, const PlannedProgram& call, int first_slot,
                        bool is_alone, std::span<const std::byte* const> inputs) {
  const std::size_t start = round_up(payload.size(), alignof(Program));
  payload.resize(start);
  put_items(payload, call.program);
  put_items(payload, inputs);
  auto& program = *reinterpret_cast<Program*>(&payload[start]);
  program.first_slot = first_slot;
  if (!is_alone) program.early_start_at = 0;
  program.inputs_at = inputs.empty() ? 0 : call.program.size();
  return start;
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

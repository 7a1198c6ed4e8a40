#include "gpu/launch/prepare.hpp"

#include <algorithm>
#include <cstring>

#include "plan/gpu_plan.hpp"
#include "util/bytes.hpp"
#include "util/math.hpp"

namespace allfold::algorithms {
namespace {

ZeroCopyLoop loop_for(const GpuTask& task, Algorithm algorithm, std::size_t bytes) {
  const Signature& call = task.at.signature;
  if (has_slices(call.kind()) && algorithm == Algorithm::one_shot) return ZeroCopyLoop::sum_whole;
  const plan::GpuCall own{call.kind(), bytes, call.type(), call.op()};
  if (!plan::has_zero_copy_loop(own, task.at.ranks())) return ZeroCopyLoop::any;
  return is_reduction(call.kind()) ? ZeroCopyLoop::sum : ZeroCopyLoop::gather;
}

std::vector<std::byte> describe_parts(const Call& call, int rank) {
  const CallParts& parts = *call.parts;
  const std::span<const Subtree> all = parts.dealing.subtrees();
  const std::span<const Subtree> own = parts.dealing.of_rank(rank);
  std::vector<protocol::TreeSource> sources;
  for (const Subtree& subtree : all) {
    const std::size_t buffer = subtree.rank == rank ? parts.buffer_of(subtree) : 0;
    sources.push_back(
        {static_cast<std::uint8_t>(subtree.offset), static_cast<std::uint8_t>(subtree.rank),
         static_cast<std::uint8_t>(subtree.merges), subtree.partial,
         static_cast<std::uint16_t>(subtree.parts), static_cast<std::uint16_t>(buffer)});
  }
  const PartsProgram program{
      .count = call.count,
      .stride = parts.stride,
      .subtrees = static_cast<std::uint16_t>(all.size()),
      .own_first = static_cast<std::uint16_t>(own.data() - all.data()),
      .own_end = static_cast<std::uint16_t>(own.data() - all.data() + own.size()),
      .leaves = static_cast<std::uint16_t>(parts.dealing.parts()),
      .most_bytes = static_cast<std::uint16_t>(parts.dealing.most_bytes()),
      .result_type = parts.output_type,
      .widths = call.fold_rule(1).widths(),
      .is_folded = parts.is_folded,
      .is_regular = parts.dealing.is_regular()};
  std::vector<std::byte> bytes(sizeof program);
  std::memcpy(bytes.data(), &program, sizeof program);
  put_items(bytes, sources);
  return bytes;
}

}  // namespace

OwnedRoute::OwnedRoute(const Call& call, int rank, int ranks)
    : bytes_(call.count * size_of(call.output_type())) {
  const FlowPeers peers = peers_of(call, rank, ranks);
  input_ = {.only = peers.to, .whole = !scatters(call.kind)};
  output_ = {.only = peers.from, .whole = !gathers(call.kind)};
  if (call.uneven) list_uneven(call, rank, ranks);
}

void OwnedRoute::list_uneven(const Call& call, int rank, int ranks) {
  const Route route(call, rank, ranks);
  const std::size_t width = size_of(call.output_type());
  bytes_ = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    for (const Extent piece : {route.piece_to(peer), route.piece_from(peer)}) {
      uneven_.push_back({piece.offset * width, piece.count * width});
      bytes_ = std::max(bytes_, piece.count * width);
    }
  }
}

GpuTask task_for(const DeviceComm& device_comm, const Call& call, protocol::Serial serial,
                 const KernelRoute& route) {
  GpuTask task{};
  task.at = device_comm.at;
  task.at.call = call.number;
  task.at.signature = serial.toggled(call.signature);
  task.at.serial = serial;
  if (serial.is_captured() && !call.continues) task.at.replay_weight = call.bytes + 1;
  task.route = route;
  task.input = call.input;
  task.output = call.output;
  task.scalar = {call.scalar, call.scalar_address};
  task.peer = static_cast<std::int16_t>(is_point_to_point(call.kind) ? call.peer : -1);
  task.in_place = call.in_place;
  return task;
}

PreparedTask::PreparedTask(const DeviceComm& device_comm, const Call& call, protocol::Serial serial,
                           bool is_alone)
    : route(call, device_comm.at.rank, device_comm.at.ranks()),
      task(task_for(device_comm, call, serial, route.get())) {
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(call.input) | reinterpret_cast<std::uintptr_t>(call.output);
  // Only the driver can say whether the buffers are registered. That is slow, so it is asked later,
  // and only if the answer matters.
  const plan::GpuSelection selection =
      call.parts ? plan::select_gpu_parts(call, device_comm.topology, device_comm.forced,
                                          device_comm.at.rank, is_alone)
                 : plan::select_gpu({call.kind, route.get().bytes, call.type, call.op},
                                    device_comm.topology, device_comm.forced,
                                    {.is_alone = is_alone,
                                     .is_registered = true,
                                     .is_aligned = addresses % plan::vector_bytes == 0,
                                     .in_place = call.in_place,
                                     .is_captured = serial.is_captured()});
  kernel = selection.kernel;
  fallback = selection.fallback;
  choice = selection.choice;
  const plan::GpuPlan& plan = selection.plan;
  task.span = plan.span;
  task.chunk = static_cast<std::uint32_t>(plan.chunk);
  task.channels = plan.channels;
  task.choice = plan.choice;
  if (call.parts) {
    task.has_parts = 1;
    if (kernel != plan::GpuKernel::fixed_rank_parts)
      parts_program = describe_parts(call, device_comm.at.rank);
  }
  // The receiver's kernel knows only its number in the team, which may not be the communicator's.
  if (call.kind == CallKind::send) {
    task.at.signature =
        serial.toggled(Signature::make(call.kind, call.type, call.op, call.peer, call.count));
  }
  const bool gated = device_comm.at.time_sliced && !is_point_to_point(call.kind);
  pauses = gated ? plan.hops : 0;
}

PreparedTask::PreparedTask(const DeviceComm& device_comm, const protocol::ProxyEndpoint& proxy,
                           const Call& call, protocol::Serial serial, const PlannedProgram& planned)
    : route(call, proxy.rank, proxy.ranks),
      task(task_for(device_comm, call, serial, route.get())),
      kernel(plan::GpuKernel::generic),
      fallback(kernel),
      choice{planned.plan.algorithm, Protocol::simple},
      planned(&planned) {
  task.span = task.route.bytes;
  task.program_bytes = static_cast<std::uint32_t>(planned.program.size());
  task.channels = planned.plan.lanes;
  task.choice = choice;
  // Only a hop tells how many rounds an uneven all-to-all has.
  const std::size_t rounds =
      has_pairwise_counts(call.kind) ? 1 : divide_up(planned.plan.chunks, planned.plan.lanes);
  constexpr std::size_t most_pauses = 1 << 20;
  pauses = device_comm.at.time_sliced
               ? static_cast<int>(std::min(rounds * planned.waits.size(), most_pauses))
               : 0;
}

void PreparedTask::offer_input(const Shifts& shifts) {
  for (int peer = 0; peer < task.at.ranks(); ++peer)
    inputs.push_back(shifted(task.input, shifts[peer]));
  task.program_bytes += inputs.size() * sizeof inputs[0];
  task.choice.protocol = choice.protocol = Protocol::direct;
}

const std::uint64_t& PreparedTask::gate_after(int step) const {
  if (planned == nullptr || planned->waits[step % planned->waits.size()] == StepKind::hop)
    return task.at.mailbox().gate;
  return reinterpret_cast<const Program*>(planned->program.data())->proxy.mailbox->gate.value;
}

Call within_host(Call call, const plan::Hosts& hosts) {
  call.peer = hosts.index_of(call.peer);
  return call;
}

bool PreparedTask::peers_read_input() const {
  const int reader = task.route.input.only;
  return has_slices(task.kind()) || (reader != RouteSide::nobody && reader != task.at.rank);
}

bool PreparedTask::peers_write_output() const {
  return choice.algorithm == Algorithm::two_shot && task.route.output.only != RouteSide::nobody;
}

ShortParts PreparedTask::short_parts(const Call& call) const {
  const CallParts& parts = *call.parts;
  ShortParts fixed{task, call.fold_rule(task.at.ranks()), parts.stride,
                   parts.buffers_of(parts.dealing.subtrees()[task.at.rank]),
                   parts.is_folded ? DataType::float32 : call.type};
  fixed.task.span *= sizeof(float);
  fixed.task.chunk *= sizeof(float);
  return fixed;
}

LoneParts PreparedTask::lone_parts() const {
  LoneParts lone{.task = task, .program = {}};
  std::ranges::copy(parts_program, lone.program);
  return lone;
}

ZeroCopyTask PreparedTask::with_offer(const Shifts& input, const Shifts& output) const {
  const int ranks = task.at.ranks();
  const KernelRoute& pieces = task.route;
  const bool sliced = choice.algorithm == Algorithm::two_shot;
  const std::size_t slice_bytes = plan::slice_of(pieces.bytes, ranks);
  const auto slice = [&](int rank) {
    return ByteRange{0, pieces.bytes}.clip({rank * slice_bytes, slice_bytes});
  };
  ZeroCopyTask zero_copy{};
  zero_copy.task = task;
  zero_copy.peers_write = sliced;
  if (sliced || pieces.output.only != RouteSide::nobody)
    zero_copy.bytes = sliced ? slice(task.at.rank).bytes : pieces.bytes;
  zero_copy.chunk = plan::chunk_in_place(zero_copy.bytes, task.channels);
  zero_copy.loop = loop_for(task, choice.algorithm, zero_copy.bytes);
  for (int peer = 0; peer < ranks; ++peer) {
    const std::size_t offset = (sliced ? slice(peer) : pieces.sent_to(peer)).offset;
    zero_copy.buffers[peer].input = shifted(task.input, input[peer] + offset);
    if (peers_write_output())
      zero_copy.buffers[peer].output = shifted(task.output, output[peer] + offset);
  }
  if (!sliced) zero_copy.buffers[task.at.rank].output = task.output;
  return zero_copy;
}

}  // namespace allfold::algorithms

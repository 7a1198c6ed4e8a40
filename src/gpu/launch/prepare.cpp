#include "gpu/launch/prepare.hpp"

#include <algorithm>

#include "plan/gpu_plan.hpp"
#include "util/math.hpp"

namespace allfold::algorithms {
namespace {

template <class Byte>
Byte* shifted(Byte* address, std::uintptr_t shift) {
  return reinterpret_cast<Byte*>(reinterpret_cast<std::uintptr_t>(address) + shift);
}

}  // namespace

OwnedRoute::OwnedRoute(const Call& call, int rank, int ranks)
    : bytes_(call.count * size_of(call.type)) {
  const FlowPeers peers = peers_of(call, rank, ranks);
  input_ = {.only = peers.to, .whole = !scatters(call.kind)};
  output_ = {.only = peers.from, .whole = !gathers(call.kind)};
  if (call.uneven) list_uneven(call, rank, ranks);
}

void OwnedRoute::list_uneven(const Call& call, int rank, int ranks) {
  const Route route(call, rank, ranks);
  bytes_ = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    for (const ByteRange range : {route.outgoing(peer), route.incoming(peer)}) {
      uneven_.push_back(range);
      bytes_ = std::max(bytes_, range.bytes);
    }
  }
}

PreparedTask::PreparedTask(const DeviceComm& device_comm, const Call& call, protocol::Serial serial,
                           bool is_alone)
    : route(call, device_comm.at.rank, device_comm.at.ranks()) {
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(call.input) | reinterpret_cast<std::uintptr_t>(call.output);
  // Only the driver can say whether the buffers are registered. That is slow, so it is asked later,
  // and only if the answer matters.
  const plan::GpuSelection selection = plan::select_gpu(
      {call.kind, route.get().bytes, call.type, call.op}, device_comm.topology, device_comm.forced,
      {.is_alone = is_alone,
       .is_registered = true,
       .is_aligned = addresses % plan::vector_bytes == 0,
       .in_place = call.in_place});
  kernel = selection.kernel;
  fallback = selection.fallback;
  choice = selection.choice;
  const plan::GpuPlan& plan = selection.plan;
  task = {.at = device_comm.at,
          .route = route.get(),
          .input = call.input,
          .output = call.output,
          .scalar = {call.scalar, call.scalar_address},
          .span = plan.span,
          .chunk = static_cast<std::uint32_t>(plan.chunk),
          .channels = plan.channels,
          .peer = static_cast<std::int16_t>(is_point_to_point(call.kind) ? call.peer : -1),
          .first_step = 0,
          .pause = false,
          .in_place = call.in_place,
          .choice = plan.choice};
  task.at.call = call.number;
  // The receiver's kernel knows only its number in the team, which may not be the communicator's.
  task.at.signature =
      serial.toggled(call.kind == CallKind::send
                         ? Signature::make(call.kind, call.type, call.op, call.peer, call.count)
                         : call.signature);
  task.at.serial = serial;
  const bool gated = device_comm.at.time_sliced && !is_point_to_point(call.kind);
  pauses = gated ? plan.hops : 0;
}

PreparedTask::PreparedTask(const DeviceComm& device_comm, const protocol::ProxyEndpoint& proxy,
                           const Call& call, protocol::Serial serial, const PlannedCall& planned)
    : route(call, proxy.rank, proxy.ranks),
      kernel(plan::GpuKernel::generic),
      fallback(kernel),
      choice{planned.plan.algorithm, Protocol::simple},
      planned(&planned) {
  task = {.at = device_comm.at,
          .route = route.get(),
          .input = call.input,
          .output = call.output,
          .scalar = {call.scalar, call.scalar_address},
          .span = route.get().bytes,
          .program_bytes = static_cast<std::uint32_t>(planned.program.size()),
          .channels = planned.plan.lanes,
          .peer = static_cast<std::int16_t>(is_point_to_point(call.kind) ? call.peer : -1),
          .first_step = 0,
          .pause = false,
          .in_place = call.in_place,
          .choice = choice};
  task.at.call = call.number;
  task.at.signature = serial.toggled(call.signature);
  task.at.serial = serial;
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

bool peers_read_input(const GpuTask& task) {
  const int reader = task.route.input.only;
  return has_slices(task.kind()) || (reader != RouteSide::nobody && reader != task.at.rank);
}

bool peers_write_output(const GpuTask& task) {
  return has_slices(task.kind()) && task.route.output.only != RouteSide::nobody;
}

ZeroCopyTask with_offer(const GpuTask& task, const Shifts& input, const Shifts& output) {
  const int ranks = task.at.ranks();
  const KernelRoute& route = task.route;
  const bool sliced = has_slices(task.kind());
  const std::size_t slice_bytes = plan::slice_of(route.bytes, ranks);
  const auto slice = [&](int rank) {
    return ByteRange{0, route.bytes}.clip({rank * slice_bytes, slice_bytes});
  };
  ZeroCopyTask zero_copy{.task = task, .bytes = 0, .chunk = 0, .buffers = {}};
  if (sliced || route.output.only != RouteSide::nobody)
    zero_copy.bytes = sliced ? slice(task.at.rank).bytes : route.bytes;
  zero_copy.chunk = plan::chunk_in_place(zero_copy.bytes, task.channels);
  for (int peer = 0; peer < ranks; ++peer) {
    const std::size_t offset = (sliced ? slice(peer) : route.sent_to(peer)).offset;
    zero_copy.buffers[peer].input = shifted(task.input, input[peer] + offset);
    if (peers_write_output(task))
      zero_copy.buffers[peer].output = shifted(task.output, output[peer] + offset);
  }
  if (!sliced) zero_copy.buffers[task.at.rank].output = task.output;
  return zero_copy;
}

}  // namespace allfold::algorithms

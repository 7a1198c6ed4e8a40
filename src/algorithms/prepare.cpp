#include "algorithms/prepare.hpp"

#include <algorithm>
#include <utility>

#include "plan/gpu_plan.hpp"

namespace allfold::algorithms {
namespace {

/// The input and the output.
std::pair<Side, Side> sides(const Call& call, int rank) {
  const Side whole{Side::everyone, true};
  const Side pieces{Side::everyone, false};
  const Side root{call.root, true};
  const auto on_root = [&](Side side) {
    return rank == call.root ? side : Side{Side::nobody, side.whole};
  };
  switch (call.kind) {
    case CallKind::all_reduce: return {whole, whole};
    case CallKind::reduce: return {root, on_root(whole)};
    case CallKind::reduce_scatter:
    case CallKind::reduce_scatter_uneven: return {pieces, whole};
    case CallKind::all_gather:
    case CallKind::all_gather_uneven: return {whole, pieces};
    case CallKind::gather: return {root, on_root(pieces)};
    case CallKind::scatter: return {on_root(pieces), root};
    case CallKind::broadcast: return {on_root(whole), root};
    case CallKind::all_to_all:
    case CallKind::all_to_all_uneven: return {pieces, pieces};
    case CallKind::send: return {root, {}};
    case CallKind::recv: return {{}, root};
    default: return {};
  }
}

}  // namespace

OwnedRoute::OwnedRoute(const Call& call, int rank, int ranks)
    : bytes_(call.count * size_of(call.type)) {
  std::tie(input_, output_) = sides(call, rank);
  if (call.uneven) list_uneven(call, rank, ranks);
}

void OwnedRoute::list_uneven(const Call& call, int rank, int ranks) {
  const auto in_bytes = [size = size_of(call.type)](Extent extent) {
    return Range{extent.offset * size, extent.count * size};
  };
  bytes_ = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    // A side that is not in pieces is as long as this rank's piece of the other.
    const Extent sent =
        input_.whole ? Extent{0, call.output_piece(rank).count} : call.input_piece(peer);
    const Extent received =
        output_.whole ? Extent{0, call.input_piece(rank).count} : call.output_piece(peer);
    for (const Extent extent : {sent, received}) {
      uneven_.push_back(in_bytes(extent));
      bytes_ = std::max(bytes_, uneven_.back().bytes);
    }
  }
}

PreparedTask::PreparedTask(const Station& station, const Call& call)
    : route(call, station.at.rank, station.at.ranks()) {
  const plan::GpuPlan plan = plan::plan_gpu({call.kind, route.get().bytes, call.type, call.op},
                                            station.topology, station.forced);
  task = {.at = station.at,
          .route = route.get(),
          .input = call.input,
          .output = call.output,
          .scalar = {call.scalar, call.scalar_address},
          .span = plan.span,
          .chunk = static_cast<std::uint32_t>(plan.chunk),
          .channels = plan.channels,
          .peer = call.root,
          .first_step = 0,
          .pause = false,
          .in_place = call.in_place,
          .choice = plan.choice};
  task.at.call = call.number;
  task.at.signature = call.signature;
  const bool gated = station.at.time_sliced && !is_point_to_point(call.kind);
  pauses = gated ? plan.hops : 0;
}

}  // namespace allfold::algorithms

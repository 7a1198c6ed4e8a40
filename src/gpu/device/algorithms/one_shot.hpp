// Any collective in one hop for each round: every rank offers each peer what the route says, then
// copies or reduces what it was offered.
//
// In place is safe, even for all-to-all: a window of the output is written only after the same
// block has sent that window of the input.
#pragma once

#include "gpu/device/algorithms/collective.hpp"

namespace allfold::algorithms {

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void offer_round(ChannelCall<T>& call, int round) {
  const KernelRoute& route = call.task.route;
  const auto piece = [&](int peer) {
    const ByteRange part = route.sent_to(peer).clip(call.window(round));
    return protocol::ByteMove{nullptr, call.task.input + part.offset, part.bytes};
  };
  if (route.input.only == RouteSide::nobody || route.input.only == call.rank()) return;
  if (!route.input.whole) return call.channel.offer_pieces(call.task.chunk, piece);
  const protocol::ByteMove whole = piece(std::max(route.input.only, 0));
  call.channel.offer_whole(whole.from, whole.bytes);
}

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void deliver_round(ChannelCall<T>& call, int round) {
  const KernelRoute& route = call.task.route;
  call.deliver(call.window(round), [&](int rank) {
    if (rank == call.rank()) {
      return call.task.input + route.sent_to(rank).clip(call.window(round)).offset;
    }
    return route.input.whole ? call.channel.whole_from(rank) : call.channel.piece_from(rank);
  });
}

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool one_shot_step(ChannelCall<T>& call, int step) {
  if (step > 0) deliver_round(call, step - 1);
  if (step > 0 && !call.task.has_round(step, call.longest())) return false;
  offer_round(call, step);
  return true;
}

}  // namespace allfold::algorithms

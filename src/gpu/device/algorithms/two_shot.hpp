// All-reduce and reduce in two hops for each round: each rank gets one slice from everyone, reduces
// it, and offers the result. It moves 2(n-1)/n of the buffer where one-shot moves n-1 times it.
#pragma once

#include "gpu/device/algorithms/collective.hpp"

namespace allfold::algorithms {

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void offer_slices(ChannelCall<T>& call, int round) {
  call.channel.offer_pieces(call.task.chunk, [&](int peer) {
    const ByteRange part = call.task.slice(peer).clip(call.window(round));
    return protocol::ByteMove{nullptr, call.task.input + part.offset, part.bytes};
  });
}

/// Into `for_peers` and the caller's output. Returns how many bytes.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE std::size_t reduce_own_slice(ChannelCall<T>& call, int round,
                                                 std::byte* for_peers) {
  const GpuTask& task = call.task;
  const ByteRange part = task.slice(call.rank()).clip(call.window(round));
  const auto source = [&](int rank) {
    return rank == call.rank() ? task.input + part.offset : call.channel.piece_from(rank);
  };
  const auto output = [&](int i) { return i == 0 ? for_peers : task.output + part.offset; };
  call.reduce(source, task.route.output.only == RouteSide::nobody ? 1 : 2, output, part.bytes);
  return part.bytes;
}

/// From `source(peer)`.
template <protocol::ThreadBlock T, class Source>
ALLFOLD_HOST_DEVICE void collect_slices(ChannelCall<T>& call, int round, const Source& source) {
  const GpuTask& task = call.task;
  if (task.route.output.only == RouteSide::nobody) return;
  call.block.copy(call.ranks() - 1, task.chunk, [&](int i) {
    const int peer = task.at.peer_at(i + 1);
    const ByteRange part = task.slice(peer).clip(call.window(round));
    return protocol::ByteMove{task.output + part.offset, source(peer), part.bytes};
  });
}

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool two_shot_step(ChannelCall<T>& call, int step) {
  const int round = step / 2;
  if (step % 2 == 1) {
    const std::size_t bytes = reduce_own_slice(call, round, call.channel.outbox());
    call.channel.offer_whole(call.channel.outbox(), bytes);
    return true;
  }
  if (round > 0)
    collect_slices(call, round - 1, [&](int peer) { return call.channel.whole_from(peer); });
  if (!call.task.has_round(round, call.task.span)) return false;
  offer_slices(call, round);
  return true;
}

/// The algorithm `general` is two-shot as a pipeline, for long messages: each hop carries one
/// round's slices and the results of the round before. That takes one hop more than there are
/// rounds, where two-shot takes twice as many. A result travels in the piece of the slot that its
/// rank has no slice for: its own.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool general_step(ChannelCall<T>& call, int step) {
  const GpuTask& task = call.task;
  if (step >= 2) {
    collect_slices(call, step - 2, [&](int peer) { return call.channel.staged(peer, peer); });
    if (!task.has_round(step - 1, task.span)) return false;
  }
  if (step >= 1) reduce_own_slice(call, step - 1, call.channel.staging(call.rank(), call.rank()));
  if (task.has_round(step, task.span)) offer_slices(call, step);
  return true;
}

}  // namespace allfold::algorithms

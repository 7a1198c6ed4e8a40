// Sums in the NVSwitch, for relaxed mode. Every rank stages its input at the same place in its
// slot, and one load from the multicast view of that place gives the sum of them all.
#pragma once

#include "gpu/device/algorithms/collective.hpp"

namespace allfold::algorithms {

/// Every rank has NVLS add the whole of each round. A last, empty hop keeps a rank from
/// leaving, and taking its memory out of the view, while another still reads it.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool multimem_one_shot_step(ChannelCall<T>& call, int step) {
  const GpuTask& task = call.task;
  const ByteRange whole{0, task.span};
  if (step > 0 && !task.has_round(step - 1, task.span)) return false;
  if (step > 0 && task.route.output.only != RouteSide::nobody) {
    const ByteRange part = whole.clip(call.window(step - 1));
    call.block.nvls_sum({.to = task.output + part.offset,
                         .from = call.channel.staged(task.at.scratch.everyone(), 0),
                         .bytes = static_cast<std::uint32_t>(part.bytes),
                         .type = task.at.signature.type(),
                         .to_everyone = false});
  }
  const ByteRange part = whole.clip(call.window(step));
  call.channel.offer_whole(task.input + part.offset, part.bytes);
  return true;
}

/// Every rank has it add one slice, and store the result in every rank's next slot. No owner writes
/// that slot in this hop, and the last hop showed that all have finished reading it.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool multimem_two_shot_step(ChannelCall<T>& call, int step) {
  const GpuTask& task = call.task;
  const int round = step / 2;
  if (step % 2 == 1) {
    const int everyone = task.at.scratch.everyone();
    const ByteRange part = task.slice(call.rank()).clip(call.window(round));
    call.block.nvls_sum({.to = call.channel.staging(everyone, call.rank()),
                         .from = call.channel.staged(everyone, call.rank()),
                         .bytes = static_cast<std::uint32_t>(part.bytes),
                         .type = task.at.signature.type(),
                         .to_everyone = true});
    return true;
  }
  if (round > 0 && task.route.output.only != RouteSide::nobody) {
    call.block.copy(call.ranks(), task.chunk, [&](int rank) {
      const ByteRange part = task.slice(rank).clip(call.window(round - 1));
      return protocol::ByteMove{task.output + part.offset, call.channel.staged(call.rank(), rank),
                                part.bytes};
    });
  }
  if (!task.has_round(round, task.span)) return false;
  call.block.copy(call.ranks(), task.chunk, [&](int rank) {
    const ByteRange part = task.slice(rank).clip(call.window(round));
    return protocol::ByteMove{call.channel.staging(call.rank(), rank), task.input + part.offset,
                              part.bytes};
  });
  return true;
}

}  // namespace allfold::algorithms

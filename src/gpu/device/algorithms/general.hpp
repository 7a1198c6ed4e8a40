// Two-shot as a pipeline, for long messages: each hop carries one round's slices and the results of
// the round before. That takes one hop more than there are rounds, where two-shot takes twice as
// many. A result travels in the piece of the slot that its rank has no slice for: its own.
#pragma once

#include "gpu/device/algorithms/two_shot.hpp"

namespace allfold::algorithms {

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

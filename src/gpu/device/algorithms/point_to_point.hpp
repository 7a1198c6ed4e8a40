// A send or receive. Chunk c goes through queue c modulo their number, whichever block serves it,
// so the two ends need not have the same number of blocks.
#pragma once

#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/queue.hpp"

namespace allfold::algorithms {

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool transfer_chunk(T& block, const GpuTask& task, int index, ByteRange part) {
  protocol::PeerQueue<T> queue(block, task.at, task.peer, index);
  if (task.kind() == CallKind::send) return queue.push(task.input + part.offset, part.bytes);
  const Signature& own = task.at.signature;
  const auto send = Signature::make(CallKind::send, own.type(), own.op(), task.at.rank, own.count);
  return queue.pop(task.output + part.offset, part.bytes, task.at.serial.toggled(send));
}

/// Runs the share of block `index` of `blocks`. False if the communicator has failed.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool run_point_to_point(T& block, const GpuTask& task, int index, int blocks) {
  for (int round = 0; task.has_round(round, task.span); ++round) {
    for (int queue = index; queue < task.channels; queue += blocks) {
      const ByteRange part = ByteRange{0, task.span}.clip(task.window(queue, round));
      // An empty message still sends its label, to be checked.
      if (part.bytes == 0 && (round > 0 || queue > 0)) break;
      if (!transfer_chunk(block, task, queue, part)) return false;
    }
  }
  return true;
}

}  // namespace allfold::algorithms

// Runs a block's share of a task.
#pragma once

#include "gpu/device/algorithms/direct.hpp"
#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/multimem.hpp"
#include "gpu/device/algorithms/one_shot.hpp"
#include "gpu/device/algorithms/point_to_point.hpp"
#include "gpu/device/algorithms/two_shot.hpp"

namespace allfold::algorithms {

/// In an uneven all-to-all, only the two ends of a piece know its size: it stands in for the count.
ALLFOLD_HOST_DEVICE Signature signature_for(const GpuTask& task, ByteRange piece) {
  Signature signature = task.at.signature;
  if (has_pairwise_counts(task.kind())) {
    signature.count = piece.bytes / size_of(signature.type());
  }
  return signature;
}

ALLFOLD_HOST_DEVICE protocol::Header header_for(const GpuTask& task, int peer) {
  const ByteRange piece = task.route.sent_to(peer);
  return {signature_for(task, piece),
          read_scalar(task.at.signature.type(), task.scalar),
          task.span,
          task.in_place,
          task.input + piece.offset,
          task.route.output.only == RouteSide::nobody ? nullptr : task.output};
}

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool run_step(ChannelCall<T>& call, int step) {
  const Choice choice = call.task.choice;
  if (choice.protocol == Protocol::direct) return direct_step(call, step);
  switch (choice.algorithm) {
    case Algorithm::two_shot: return two_shot_step(call, step);
    case Algorithm::general: return general_step(call, step);
    case Algorithm::multimem_one_shot: return multimem_one_shot_step(call, step);
    case Algorithm::multimem_two_shot: return multimem_two_shot_step(call, step);
    default: return one_shot_step(call, step);
  }
}

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool run_channel(T& block, const GpuTask& task, int index) {
  const Protocol protocol = task.choice.protocol;
  const std::uint32_t packet_bytes = plan::uses_packets(protocol) ? task.chunk : 0;
  ChannelCall<T> call{
      block, task, {block, task.at, index, packet_bytes, protocol == Protocol::ll128}};
  if (!call.channel.open([&](int peer) { return header_for(task, peer); })) return false;
  const auto expected = [&](int peer) {
    return signature_for(task, task.route.received_from(peer));
  };
  for (int step = task.first_step;; ++step) {
    // A slice that one peer has written is good only if no other gave up its input meanwhile.
    const bool confirm = step == 2 && task.choice == Choice{Algorithm::two_shot, Protocol::direct};
    if (step > 0 && !call.channel.receive(expected, confirm)) {
      if (protocol == Protocol::direct) call.channel.retract();
      return false;
    }
    if (!run_step(call, step)) break;
    // What earlier kernels wrote is public already.
    call.channel.send(protocol == Protocol::simple || (protocol == Protocol::direct && step > 0));
    if (task.pause) break;
  }
  call.channel.close();
  return true;
}

/// Runs the share of block `index` of `blocks`. Ranks may have different numbers of blocks: all
/// take the channels in ascending order, so the lowest unfinished one always has everyone's
/// attention. False if the communicator has failed.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool run_collective(T& block, const GpuTask& task, int index, int blocks) {
  for (int channel = index; channel < task.channels; channel += blocks) {
    if (channel != index) block.sync();
    if (!run_channel(block, task, channel)) return false;
  }
  return true;
}

/// Apart from the rest, since a GPU that has to jump over code waits for memory.
template <protocol::ThreadBlock T>
ALLFOLD_OUT_OF_LINE void run_epilogue(T block, const GpuTask& task, int index, int blocks,
                                      bool finished) {
  Epilogue epilogue(block, task, index, blocks);
  finished ? epilogue.await_other_blocks() : epilogue.give_up();
}

/// The same as `run_collective` for any call, from counting it to its epilogue.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void run_task(T& block, const GpuTask& task, int index, int blocks) {
  if (task.first_step == 0) count_call(block, task.at, counter_of(task), index);
  const bool finished = task.is_message() ? run_point_to_point(block, task, index, blocks)
                                          : run_collective(block, task, index, blocks);
  if (!finished || task.is_followed) [[unlikely]]
    run_epilogue(block, task, index, blocks, finished);
}

}  // namespace allfold::algorithms

// The algorithms for ranks that can reach each other's buffers. The first hop carries addresses and
// says that the buffers are ready; the last says that nobody needs them any more.
#pragma once

#include "gpu/device/algorithms/collective.hpp"

namespace allfold::algorithms {

/// Reduces this rank's slice of every input into every output. No other block touches those bytes.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void reduce_slice_for_all(ChannelCall<T>& call) {
  for (int round = 0; call.task.has_round(round, call.task.span); ++round) {
    const ByteRange part = call.task.slice(call.rank()).clip(call.window(round));
    const auto source = [&](int rank) {
      return call.channel.header_from(rank).input + part.offset;
    };
    const auto output = [&](int i) {
      std::byte* buffer = call.channel.header_from(call.task.at.peer_at(i)).output;
      return buffer != nullptr ? buffer + part.offset : nullptr;
    };
    call.reduce(source, call.ranks(), output, part.bytes);
  }
}

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE auto peers_inputs(const ChannelCall<T>& call, int round) {
  return [&call, offset = call.window(round).offset](int rank) {
    return call.channel.header_from(rank).input + offset;
  };
}

/// Whether some rank's result would land on input that its peers have yet to read.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool overwrites_inputs(const ChannelCall<T>& call) {
  if (!overwrites_input_in_place(call.task.kind())) return false;
  for (int rank = 0; rank < call.ranks(); ++rank) {
    if (call.channel.header_from(rank).in_place) return true;
  }
  return false;
}

/// Holds each round's result in the slot until a hop shows that all ranks have read that window.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool read_through_slot(ChannelCall<T>& call, int round) {
  const GpuTask& task = call.task;
  const std::size_t piece_bytes = task.at.scratch.geometry().piece_bytes();
  if (round > 0) {
    call.block.copy(is_reduction(task.kind()) ? 1 : call.ranks(), task.chunk, [&](int rank) {
      const ByteRange part = task.route.received_from(rank).clip(call.window(round - 1));
      const std::byte* held = call.channel.whole_from(call.rank()) + rank * piece_bytes;
      return protocol::ByteMove{task.output + part.offset, held, part.bytes};
    });
  }
  if (!task.has_round(round, call.longest())) return false;
  call.deliver(call.window(round), peers_inputs(call, round),
               [&](int rank, ByteRange) { return call.channel.outbox() + rank * piece_bytes; });
  return true;
}

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool direct_step(ChannelCall<T>& call, int step) {
  if (step == 0) return true;
  const bool two_shot = call.task.choice.algorithm == Algorithm::two_shot;
  if (!two_shot && overwrites_inputs(call)) return read_through_slot(call, step - 1);
  if (step == 2) return false;
  if (two_shot) {
    reduce_slice_for_all(call);
  } else {
    const std::size_t longest = call.longest();
    for (int round = 0; call.task.has_round(round, longest); ++round) {
      call.deliver(call.window(round), peers_inputs(call, round));
    }
  }
  return true;
}

}  // namespace allfold::algorithms

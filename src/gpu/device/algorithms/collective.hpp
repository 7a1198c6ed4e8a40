// What the algorithms share. Each is a function that does one step: the work between two hops.
// It returns whether another hop follows.
#pragma once

#include <algorithm>
#include <cstddef>

#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/channel.hpp"

namespace allfold::algorithms {

/// One channel's share of a collective.
template <protocol::ThreadBlock T>
struct ChannelCall {
  T& block;
  const GpuTask& task;
  protocol::GpuChannel<T> channel;

  [[nodiscard]] ALLFOLD_HOST_DEVICE int rank() const { return task.at.rank; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE int ranks() const { return task.at.ranks(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE ByteRange window(int round) const {
    return task.window(channel.index(), round);
  }

  /// The longest piece on any rank. Known after the first hop.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::size_t longest() const {
    std::size_t bytes = task.span;
    if (!has_pairwise_counts(task.kind())) return bytes;
    for (int peer = 0; peer < ranks(); ++peer) {
      bytes = std::max(bytes, std::size_t{channel.header_from(peer).span});
    }
    return bytes;
  }

  /// Reduces `source(rank)` of every rank into each `output(i)` that is not null.
  template <class Source, class Output>
  ALLFOLD_HOST_DEVICE void reduce(const Source& source, int outputs, const Output& output,
                                  std::size_t bytes) {
    if (bytes == 0) return;
    const auto operand = [&](int rank) {
      return protocol::RankOperand{source(rank), channel.header_from(rank).scalar};
    };
    const Signature& signature = task.at.signature;
    block.reduce(signature.type(), signature.op(), ranks(), operand, outputs, output, bytes);
  }

  /// Takes `window` of the piece that each rank has for this one, found at `source(rank)`, and
  /// writes `part` of the result to `output(rank, part)`.
  template <class Source, class Output>
  ALLFOLD_HOST_DEVICE void deliver(ByteRange window, const Source& source, const Output& output) {
    if (is_reduction(task.kind())) {
      const ByteRange part = task.route.received_from(rank()).clip(window);
      return reduce(
          source, 1, [&](int) { return output(0, part); }, part.bytes);
    }
    const int only = task.route.output.only;
    if (only == RouteSide::nobody) return;
    block.copy(only == RouteSide::everyone ? ranks() : 1, window.bytes, [&](int i) {
      const int from = only == RouteSide::everyone ? task.at.peer_at(i) : only;
      const ByteRange part = task.route.received_from(from).clip(window);
      return protocol::ByteMove{output(from, part), source(from), part.bytes};
    });
  }

  /// The same, into the caller's buffer.
  template <class Source>
  ALLFOLD_HOST_DEVICE void deliver(ByteRange window, const Source& source) {
    deliver(window, source, [&](int, ByteRange part) { return task.output + part.offset; });
  }
};

}  // namespace allfold::algorithms

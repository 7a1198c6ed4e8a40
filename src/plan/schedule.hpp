// What one rank does for each chunk of a call across hosts, as plain data that a kernel can read.
//
// The ranks of a host meet in hops, and then read each other's memory. Transfers go only to other
// hosts. Every chunk of a call has the same schedule, and chunks need no order among them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/call.hpp"

namespace allfold::plan {

enum class BufferKind : std::uint8_t {
  // The caller's buffers. Offsets in them move on by the operation's stride with each chunk.
  input,
  output,
  /// The rank's own memory for one chunk. Transfers use the second, and never the first.
  scratch,
  network,
  /// The rank's own memory that the next hop publishes to its host.
  staging,
  /// What `owner` published in the last hop. It lasts until this rank begins the next one.
  staged,
  /// A part of `owner`'s input. If that rank works zero-copy, it is at `offset` in that input.
  /// Otherwise it is `staged`, at `staged_at`.
  offered,
};

/// What a buffer holds, which gives its type. Only a call with parts has results unlike its inputs.
enum class Content : std::uint8_t { results, inputs, partials };

/// `partials` are the accumulators of a subtree.
inline std::size_t width_of(Content content, const Call& call) {
  if (content == Content::results) return size_of(call.output_type());
  return size_of(content == Content::partials ? partial_type(call.type, call.op) : call.type);
}

/// Where some elements start.
struct BufferRef {
  [[nodiscard]] constexpr bool is_partial() const { return content == Content::partials; }

  /// In bytes, like `staged_at`.
  std::uint64_t offset = 0;
  std::uint32_t staged_at = 0;
  /// A rank's number on its host.
  std::uint16_t owner = 0;
  BufferKind buffer = BufferKind::scratch;
  Content content = Content::results;
};

/// How many elements an operation has in each chunk. Chunks are padded to one size, and only an
/// operation on a single piece of the caller's buffers stops at that piece's end.
struct Length {
  static constexpr Length always(std::size_t count) {
    return {count, static_cast<std::uint32_t>(count), 0};
  }

  [[nodiscard]] constexpr std::uint32_t in_chunk(std::uint64_t chunk) const {
    const std::uint64_t left = total - std::min(total, chunk * stride);
    return left < count ? static_cast<std::uint32_t>(left) : count;
  }

  /// From its start in the first chunk to the end of the piece.
  std::uint64_t total = 0;
  std::uint32_t count = 0;
  std::uint32_t stride = 0;
};

enum class OperationKind : std::uint8_t {
  /// Copies in a row do not depend on each other, up to one that `is_awaited`.
  copy,
  /// A copy of the input to `staging`, which a rank that works zero-copy leaves out.
  offer,
  /// The reduction tree (docs/numerics.md) over its sources, which makes results unless its
  /// destination is partial. In a pre-multiplied sum, a source that is not partial is this rank's
  /// own input.
  fold,
  /// A barrier among the host's ranks, in which they compare their calls. All have the same number
  /// of hops in each chunk, and a rank that is alone on its host has none.
  hop,
  /// These two only start a transfer. Two ranks' transfers match in the order in which each lists
  /// them. An empty one is left out, except in the first chunk.
  send,
  receive,
  /// Waits for all the transfers that the chunk has started.
  wait,
};

struct ScheduleOperation {
  static constexpr unsigned ref_bits = 24;

  [[nodiscard]] constexpr bool is_copy() const { return kind <= OperationKind::offer; }
  [[nodiscard]] constexpr bool is_transfer() const {
    return kind == OperationKind::send || kind == OperationKind::receive;
  }
  [[nodiscard]] constexpr bool blocks() const {
    return kind == OperationKind::hop || kind == OperationKind::wait;
  }

  /// In an uneven all-to-all, only the two ends of a transfer can agree on its `total`.
  Length length;
  /// Its `refs` buffers start here in `Schedule::refs`: the destination, and then the sources. A
  /// transfer has one.
  std::uint32_t first_ref : ref_bits = 0;
  OperationKind kind : 7 = OperationKind::wait;
  /// For a copy whose destination the next copy may read.
  bool is_awaited : 1 = false;
  std::uint16_t refs = 0;
  /// The other end of a transfer, as the communicator numbers it.
  std::uint16_t peer = 0;
};

struct Schedule {
  std::vector<ScheduleOperation> operations;
  std::vector<BufferRef> refs;
  std::size_t scratch_bytes = 0;
  std::size_t network_bytes = 0;
  /// Whether this rank may let its host read its input in place. It then tells them the address in
  /// a chunk's first hop, and they have finished reading by the second.
  bool allows_zero_copy = false;
};

}  // namespace allfold::plan

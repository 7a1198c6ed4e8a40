// A checked call as plain data: what the API hands to a back end.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "allfold/types.hpp"
#include "core/fused_norm.hpp"
#include "core/parts.hpp"
#include "core/signature.hpp"
#include "util/math.hpp"

namespace allfold {

class Completion;

/// A run of elements within a buffer.
struct Extent {
  std::size_t offset = 0;
  std::size_t count = 0;

  bool operator==(const Extent&) const = default;
};

/// The pieces of an uneven call, one for each rank. A side that is not in pieces is empty.
/// Offsets are local facts: ranks agree on the counts alone.
struct UnevenPieces {
  std::vector<Extent> input;
  std::vector<Extent> output;
};

struct Call {
  CallKind kind = CallKind::none;
  DataType type = DataType::uint8;
  Op op = Op::sum;
  int root = 0;
  /// Null on a rank that has no such side, such as a broadcast's receiver; maybe for count 0.
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  /// The most elements that one rank has for another, as far as all ranks know. That is 0 where
  /// counts are agreed pair by pair.
  std::size_t count = 0;
  std::shared_ptr<const UnevenPieces> uneven{};
  /// Null unless the sum is normalized. `type` and `count` are then those of the input.
  std::shared_ptr<const FusedNorm> norm{};
  /// Null unless the leaves of the tree are parts. `count` and the pieces then describe one part.
  std::shared_ptr<const CallParts> parts{};
  /// Null unless the input is the library's own memory.
  std::shared_ptr<const void> input_owner{};
  /// Whether input and output overlap, in the one way that the call allows.
  bool in_place = false;
  /// It is a later part of a call that has been counted.
  bool continues = false;
  /// The other end of a send or receive.
  int peer = 0;
  /// The pre-multiplied sum's scalar: the accumulator's bits (numeric/scalar.hpp), unless
  /// `scalar_address` points to one element of `type`, to be read when the call runs.
  std::uint64_t scalar = 0;
  const void* scalar_address = nullptr;
  Stream stream{};
  /// The length of the caller's longer buffer, for statistics.
  std::size_t bytes = 0;
  /// Null unless it runs in the background, while the program may do other work.
  const Completion* completion = nullptr;

  /// Errors show it to the user, so it names a root or a peer by the communicator's number. `root`
  /// and `peer` are in the numbering of the back end's team, which may be another.
  Signature signature{};
  /// Counts this rank's calls from 1. Set when the call is handed over.
  std::uint64_t number = 0;
  /// Set then too, but only where ranks may capture in any order: the graph capture that `stream`
  /// is part of, or 0.
  std::optional<std::uint64_t> capture{};

  /// If so, it has no place in the sequence of collectives that the ranks' histories share.
  [[nodiscard]] bool is_unordered_capture() const { return capture.value_or(0) != 0; }

  [[nodiscard]] DataType output_type() const { return parts ? parts->output_type : type; }
  /// A rank with no parts has no input to point into.
  [[nodiscard]] const std::byte* input_from(std::size_t element) const {
    return input == nullptr ? nullptr : input + element * size_of(type);
  }
  /// For a reduction on `ranks` ranks. It lacks a scalar that is in memory.
  [[nodiscard]] FoldRule fold_rule(int ranks) const {
    return {type, output_type(), op, parts ? parts->dealing.parts() : ranks, scalar};
  }
  /// The type in which the ranks pass a reduction's results on. With parts, a `reduce` leaves the
  /// narrowing to its root, so that the others need not know the output's type.
  [[nodiscard]] DataType shared_result_type() const {
    return narrows_at_root() ? partial_type(type, op) : output_type();
  }
  [[nodiscard]] bool narrows_at_root() const { return parts && is_to_root(kind); }
  /// Calls that are not uneven and have equal keys have the same schedule across hosts.
  [[nodiscard]] std::array<std::uint64_t, 4> schedule_key() const {
    const std::uint64_t local = static_cast<std::uint64_t>(output_type()) << 2U |
                                (parts && parts->is_folded ? 2U : 0U) | (in_place ? 1U : 0U);
    return {signature.word, signature.count, count,
            parts ? mix_into(parts->dealing.checksum(), local) : local};
  }

  /// Calls with one key run in order: the collectives, the sends to one peer, or the receives from
  /// one peer. Calls with different keys may run side by side.
  [[nodiscard]] int queue_key() const {
    return is_point_to_point(kind) ? 2 * peer + (kind == CallKind::send ? 0 : 1) : -1;
  }

  /// Rank `rank`'s piece of an input, or output, that holds one for each rank.
  [[nodiscard]] Extent input_piece(int rank) const {
    return uneven ? uneven->input[rank] : Extent{rank * count, count};
  }
  [[nodiscard]] Extent output_piece(int rank) const {
    return uneven ? uneven->output[rank] : Extent{rank * count, count};
  }
};

}  // namespace allfold

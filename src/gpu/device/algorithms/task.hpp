// One rank's part in one call, as a kernel takes it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "allfold/options.hpp"
#include "core/route.hpp"
#include "gpu/device/protocol/mailbox.hpp"
#include "numeric/element.hpp"
#include "plan/gpu_topology.hpp"

namespace allfold::algorithms {

/// One of a rank's two buffers, as a piece for each rank.
struct RouteSide {
  static constexpr int everyone = FlowPeers::everyone;
  static constexpr int nobody = FlowPeers::nobody;

  /// The one rank that has a piece, or else one of the two above.
  int only = nobody;
  /// Whether all pieces are the whole buffer.
  bool whole = true;
};

/// A call's route (core/route.hpp) as plain data, which a kernel can take as an argument.
struct KernelRoute {
  RouteSide input, output;
  /// The size of each piece; of the longest, if they are uneven.
  std::size_t bytes;
  /// Null, or for each rank the input piece and then the output piece.
  const ByteRange* uneven;

  [[nodiscard]] constexpr ByteRange sent_to(int rank) const {
    return uneven != nullptr ? uneven[2 * rank] : even_piece(input, rank);
  }
  [[nodiscard]] constexpr ByteRange received_from(int rank) const {
    return uneven != nullptr ? uneven[2 * rank + 1] : even_piece(output, rank);
  }

 private:
  [[nodiscard]] constexpr ByteRange even_piece(RouteSide side, int rank) const {
    if (side.only != RouteSide::everyone && side.only != rank) return {0, 0};
    return {side.whole ? 0 : rank * bytes, bytes};
  }
};

/// The pre-multiplied sum's scalar.
struct Scalar {
  std::uint64_t bits;
  /// If not null, one element of the call's type that stands in for `bits`.
  const void* address;
};

/// The rank's previous kernel, where it is of a kind that lets the next one start only once it has
/// taken its epochs and ended its first hop. The fixed-rank LL kernel can then no longer fail.
enum class Predecessor : std::uint8_t { unknown, fixed_rank_ll, zero_copy };

constexpr std::uint32_t hops_of(Predecessor kernel) {
  return kernel == Predecessor::zero_copy ? 2 : 1;
}

struct GpuTask {
  protocol::Endpoint at;
  KernelRoute route;
  const std::byte* input;
  std::byte* output;
  Scalar scalar;
  /// The length that the channels share out: a two-shot's slice, or else the longest piece.
  std::size_t span;
  union {
    /// How much of that a channel or queue takes at a time.
    std::uint32_t chunk;
    /// For a call that has a program.
    std::uint32_t program_bytes;
  };
  int channels;
  /// The other end of a send or receive, or -1 in a collective.
  std::int16_t peer;
  Predecessor predecessor = Predecessor::unknown;
  /// Whether the same kernel goes on to a call that must not start before this one is over.
  bool is_followed = false;
  /// A kernel runs from this step to the end, or with `pause` only to the next hop.
  int first_step;
  bool pause;
  bool in_place;
  Choice choice;
  /// Where in the launch's payload the `Program` of a call across hosts is, or the `PartsProgram`
  /// of a call that `has_parts` on one host. Otherwise 0.
  std::uint32_t program_at : 31 = 0;
  std::uint32_t has_parts : 1 = 0;

  [[nodiscard]] constexpr CallKind kind() const { return at.signature.kind(); }
  /// Asked this way rather than of the kind, the compiler puts a message's code first. A GPU takes
  /// half a microsecond to jump over the collectives' code.
  [[nodiscard]] constexpr bool is_message() const { return peer >= 0; }

  /// The part of the span that a channel handles in a round.
  [[nodiscard]] constexpr ByteRange window(int channel, int round) const {
    return {(static_cast<std::size_t>(round) * channels + channel) * chunk, chunk};
  }
  /// Even an empty call has one round, in which ranks compare signatures.
  [[nodiscard]] constexpr bool has_round(int round, std::size_t longest) const {
    return round == 0 || window(0, round).offset < longest;
  }
  /// The part of the buffers that `rank` reduces in a two-shot.
  [[nodiscard]] constexpr ByteRange slice(int rank) const {
    return ByteRange{0, route.bytes}.clip({rank * span, span});
  }
};

/// A rank's buffers at the addresses that one peer has for them: the input that the peer is to
/// read, and where it is to write, or null.
struct alignas(16) PeerBuffers {
  const std::byte* input;
  std::byte* output;
};

/// The loops of zero_copy.hpp. All but the first need whole vectors on at most `register_ranks`.
enum class ZeroCopyLoop : std::uint8_t { any, sum, sum_whole, gather };

/// A task with an offer to run it zero-copy (zero_copy.hpp).
struct ZeroCopyTask {
  /// As it runs if the offer is declined. The offer has the same channels.
  GpuTask task;
  /// How much this rank takes from each input, and how much of that a channel takes at a time.
  std::size_t bytes;
  std::uint32_t chunk;
  ZeroCopyLoop loop;
  /// Whether the ranks write to each other's outputs.
  bool peers_write;
  PeerBuffers buffers[plan::most_zero_copy_ranks];
};

template <DataType Type>
ALLFOLD_HOST_DEVICE std::uint64_t widen_scalar(const void* element) {
  using Format = numeric::Format<Type>;
  return numeric::scalar_bits(
      Format::widen(*static_cast<const typename Format::Storage*>(element)));
}

/// The accumulator's bits, read now if the scalar lives in memory.
ALLFOLD_HOST_DEVICE std::uint64_t read_scalar(DataType type, const Scalar& scalar) {
  if (scalar.address == nullptr) return scalar.bits;
  switch (type) {
    case DataType::float8_e4m3: return widen_scalar<DataType::float8_e4m3>(scalar.address);
    case DataType::float8_e5m2: return widen_scalar<DataType::float8_e5m2>(scalar.address);
    case DataType::float16: return widen_scalar<DataType::float16>(scalar.address);
    case DataType::bfloat16: return widen_scalar<DataType::bfloat16>(scalar.address);
    default: break;
  }
  switch (size_of(type)) {
    case 1: return widen_scalar<DataType::uint8>(scalar.address);
    case 2: return widen_scalar<DataType::uint16>(scalar.address);
    case 4: return widen_scalar<DataType::uint32>(scalar.address);
    default: return widen_scalar<DataType::uint64>(scalar.address);
  }
}

}  // namespace allfold::algorithms

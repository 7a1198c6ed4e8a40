// What ranks must agree on in a call, in two words that fit beside a flag.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "allfold/types.hpp"

namespace allfold {

/// The most ranks that a communicator may have.
inline constexpr int max_ranks = 4096;

enum class CallKind : std::uint8_t {
  none,
  all_reduce,
  reduce,
  reduce_scatter,
  reduce_scatter_uneven,
  all_gather,
  all_gather_uneven,
  gather,
  scatter,
  broadcast,
  all_to_all,
  all_to_all_uneven,
  barrier,
  split,
  send,
  recv,
};

constexpr bool is_reduction(CallKind kind) {
  return kind >= CallKind::all_reduce && kind <= CallKind::reduce_scatter_uneven;
}

/// Whether each rank may reduce a slice on behalf of the others.
constexpr bool has_slices(CallKind kind) {
  return kind == CallKind::all_reduce || kind == CallKind::reduce;
}

constexpr bool is_point_to_point(CallKind kind) { return kind >= CallKind::send; }

/// The public method's name: uneven forms share it with even ones.
std::string_view name(CallKind kind);

struct Signature {
  /// `detail` is the root, the peer, or a digest of uneven counts; its low 48 bits are kept.
  static constexpr Signature make(CallKind kind, DataType type, Op op, std::uint64_t detail,
                                  std::uint64_t count) {
    return {static_cast<std::uint64_t>(kind) | static_cast<std::uint64_t>(type) << 8U |
                static_cast<std::uint64_t>(op) << 12U | detail << 16U,
            count};
  }

  [[nodiscard]] constexpr CallKind kind() const { return static_cast<CallKind>(word & 0xFFU); }
  [[nodiscard]] constexpr DataType type() const { return static_cast<DataType>(word >> 8U & 0xFU); }
  [[nodiscard]] constexpr Op op() const { return static_cast<Op>(word >> 12U & 0xFU); }
  [[nodiscard]] constexpr std::uint64_t detail() const { return word >> 16U; }
  constexpr bool operator==(const Signature&) const = default;

  std::uint64_t word;
  std::uint64_t count;
};

/// Such as "all_reduce(1000 × float32, sum)". Safe on any bits, since peers supply them.
std::string describe(const Signature& signature);

}  // namespace allfold

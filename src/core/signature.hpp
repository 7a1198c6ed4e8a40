// What ranks must agree on in a call, in two words that fit beside a flag.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "allfold/types.hpp"
#include "core/collectives.hpp"
#include "core/fused_norm.hpp"

namespace allfold {

/// The most ranks that a communicator may have.
inline constexpr int max_ranks = 4096;

// A signature has 4 bits for each. With more types or operators, they must take some of `detail`'s.
static_assert(static_cast<unsigned>(all_data_types.back()) < 16 && all_data_types.size() <= 16);
static_assert(static_cast<unsigned>(all_ops.back()) < 16 && all_ops.size() <= 16);

struct Signature {
  /// `detail` is the root, the peer, or a digest of uneven counts; its low 48 bits are kept.
  static constexpr Signature make(CallKind kind, DataType type, Op op, std::uint64_t detail,
                                  std::uint64_t count) {
    return {static_cast<std::uint64_t>(kind) | static_cast<std::uint64_t>(type) << 8U |
                static_cast<std::uint64_t>(op) << 12U | detail << 16U,
            count};
  }

  /// For a call that has no arguments to agree on.
  static constexpr Signature of(CallKind kind) {
    return make(kind, DataType::uint8, Op::sum, 0, 0);
  }

  [[nodiscard]] constexpr CallKind kind() const { return static_cast<CallKind>(word & 0xFFU); }
  [[nodiscard]] constexpr DataType type() const { return static_cast<DataType>(word >> 8U & 0xFU); }
  [[nodiscard]] constexpr Op op() const { return static_cast<Op>(word >> 12U & 0xFU); }
  [[nodiscard]] constexpr std::uint64_t detail() const { return word >> 16U; }
  /// Whether it is from `signature_with_parts`.
  [[nodiscard]] constexpr bool has_parts() const {
    return kind() != CallKind::all_reduce_rms_norm && count >> 63U != 0;
  }
  /// The count that the caller passed, unless the call is a fused one.
  [[nodiscard]] constexpr std::uint64_t elements() const {
    return has_parts() ? count % (std::uint64_t{1} << 48U) : count;
  }
  /// What `rank` expects its peer to have. For a receive, that is the matching send.
  [[nodiscard]] constexpr Signature expected_by(int rank) const {
    return kind() == CallKind::recv ? make(CallKind::send, type(), op(), rank, count) : *this;
  }
  constexpr bool operator==(const Signature&) const = default;

  std::uint64_t word;
  std::uint64_t count;
};

struct CallParts;

/// Adds the parts to the signature of a reduction that is not fused. Its `detail` then has the
/// root, the output's type, the number of parts and some bits of a checksum. The rest of that, and
/// a flag, are above the elements in its `count`.
Signature signature_with_parts(Signature plain, const CallParts& parts);
/// What `describe` adds for such a signature.
std::string describe_parts(const Signature& signature);

/// The most rows that a fused call's signature can hold.
inline constexpr std::uint64_t most_fused_rows = (std::uint64_t{1} << 36U) - 1;

/// Its `detail` has the row length and then `eps`. Its `count` has the rows, the variant, and a
/// digest of `eps`, the weight's offset, a given scale and the parts. `type` is the input's, and
/// `parts` may be null.
Signature signature_of(const FusedNorm& norm, DataType type, const CallParts* parts);
/// `describe` for such a signature.
std::string describe_fused_norm(const Signature& signature);

/// Such as "all_reduce(1000 × float32, sum)". Safe on any bits, since peers supply them.
std::string describe(const Signature& signature);

}  // namespace allfold

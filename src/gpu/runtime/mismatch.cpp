#include "gpu/runtime/mismatch.hpp"

#include <algorithm>
#include <map>

#include "health/diagnosis.hpp"
#include "util/text.hpp"

namespace allfold::gpu {
namespace {

/// One side of a disagreement.
struct NumberedSignature {
  Signature signature;
  protocol::Serial serial;
};

/// Takes the serial number out of what a peer sent. Only a digest of counts or parts, and a fused
/// call's `eps`, reach as far into the word as that does. They are taken to be as expected if the
/// other bits are, which have more of that digest, or one of `eps`.
NumberedSignature decode(const Signature& sent, const NumberedSignature& expected) {
  const auto [word, count] = expected.signature;
  const bool has_digest = (is_uneven(sent.kind()) && !has_pairwise_counts(sent.kind())) ||
                          sent.kind() == CallKind::all_reduce_rms_norm || sent.has_parts();
  protocol::Serial serial{static_cast<std::uint32_t>(sent.word >> 32U)};
  if (has_digest) {
    const bool is_alike = static_cast<std::uint32_t>(sent.word ^ word) == 0 && sent.count == count;
    serial.bits =
        is_alike ? serial.bits ^ static_cast<std::uint32_t>(word >> 32U) : expected.serial.bits;
  }
  return {serial.toggled(sent), serial};
}

Error order_mismatch(std::uint64_t call, const Signature& signature,
                     const std::map<int, protocol::Serial>& serials) {
  const char* const noun = is_point_to_point(signature.kind()) ? " message " : " collective ";
  std::string text = concat("call ", call, ", ", describe(signature), ": ");
  std::vector<int> ranks;
  for (const auto& [rank, serial] : serials) {
    text += concat(ranks.empty() ? "" : ", ", "rank ", rank, " is in ");
    text +=
        serial.is_captured() && serial.number() == 0
            ? "a graph"
            : concat(serial.is_captured() ? "its captured" : "its eager", noun, serial.number());
    ranks.push_back(rank);
  }
  return MismatchError(text + "; ranks must capture, make calls and launch graphs in one order",
                       std::move(ranks), call);
}

}  // namespace

Error mismatch_between(std::uint64_t call, int rank, const Signature& ours, protocol::Serial serial,
                       int peer, const Signature& sent) {
  const Signature expected = ours.expected_by(rank);
  const auto [theirs, their_serial] = decode(sent, {expected, serial});
  if (theirs == expected) return order_mismatch(call, ours, {{rank, serial}, {peer, their_serial}});
  if (ours.word != theirs.word || !has_pairwise_counts(ours.kind()))
    return health::mismatch_error(call, rank, ours, peer, theirs);
  return MismatchError(
      concat("call ", call, ": in all_to_all, rank ", peer, " has ", theirs.count, " × ",
             theirs.type(), " for rank ", rank, ", which expects ", ours.count, " × ", ours.type()),
      {std::min(rank, peer), std::max(rank, peer)}, call);
}

}  // namespace allfold::gpu

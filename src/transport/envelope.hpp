// What announces a parcel between hosts. A short parcel's data follows in the same message.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>

#include "transport/wires.hpp"

namespace allfold::transport {

struct Envelope {
  static constexpr std::size_t most_enclosed = 16 << 10;
  /// A shorter message may be padded to this length (ucx.hpp has why).
  static constexpr std::size_t padded_bytes = 1344;
  /// The `position` of one that only brings credit.
  static constexpr std::uint64_t credit_only = -1;

  [[nodiscard]] std::size_t enclosed() const {
    return stamp.bytes <= most_enclosed ? stamp.bytes : 0;
  }

  std::uint32_t source;
  std::uint32_t lane;
  /// What the channel's earlier parcels weigh.
  std::uint64_t position;
  /// The same for those that the source has taken from the opposite channel.
  std::uint64_t taken;
  Stamp stamp;
};

/// Nothing unless `message` is one envelope, with its data, from one of `ranks` ranks.
inline std::optional<Envelope> read_envelope(std::span<const std::byte> message,
                                             std::size_t ranks) {
  Envelope envelope{};
  if (message.size() < sizeof envelope) return std::nullopt;
  std::memcpy(&envelope, message.data(), sizeof envelope);
  const std::size_t bytes = sizeof envelope + envelope.enclosed();
  const bool valid =
      envelope.source < ranks && envelope.lane < lanes &&
      (message.size() == bytes || message.size() == std::max(bytes, Envelope::padded_bytes));
  return valid ? std::optional{envelope} : std::nullopt;
}

}  // namespace allfold::transport

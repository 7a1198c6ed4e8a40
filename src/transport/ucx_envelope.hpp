// What announces a message between hosts. A short message's data follows it in the same UCX send.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>

#include "transport/transport.hpp"

namespace allfold::transport {

struct UcxEnvelope {
  static constexpr std::size_t most_enclosed = most_copied_bytes;
  /// A shorter message may be padded to this length (ucx.hpp has why).
  static constexpr std::size_t padded_bytes = 1344;
  /// The `position` of one that only brings credit.
  static constexpr std::uint64_t credit_only = -1;

  [[nodiscard]] std::size_t enclosed() const {
    return header.bytes <= most_enclosed ? header.bytes : 0;
  }

  std::uint32_t source;
  std::uint32_t channel;
  /// The weight of the channel's earlier messages.
  std::uint64_t position;
  /// The same for those that the source has taken from the opposite channel.
  std::uint64_t taken;
  MessageHeader header;
};

/// Nothing unless `message` is one envelope, with its data, from one of `ranks` ranks.
inline std::optional<UcxEnvelope> read_envelope(std::span<const std::byte> message,
                                                std::size_t ranks) {
  UcxEnvelope envelope{};
  if (message.size() < sizeof envelope) return std::nullopt;
  std::memcpy(&envelope, message.data(), sizeof envelope);
  const std::size_t bytes = sizeof envelope + envelope.enclosed();
  const bool valid =
      envelope.source < ranks && envelope.channel < network_channels &&
      (message.size() == bytes || message.size() == std::max(bytes, UcxEnvelope::padded_bytes));
  return valid ? std::optional{envelope} : std::nullopt;
}

}  // namespace allfold::transport

// What announces a message between hosts. The data may be enclosed: it follows in the same UCX
// send.
#pragma once

#include <cstring>
#include <optional>
#include <span>

#include "transport/transit_timer.hpp"
#include "transport/transport.hpp"

namespace allfold::transport {

struct UcxEnvelope {
  static constexpr std::size_t most_enclosed = 64 << 20;
  /// A shorter message may be padded to this length (ucx.hpp has why).
  static constexpr std::size_t padded_bytes = 1344;
  /// The `position` of one that only brings credit.
  static constexpr std::uint64_t credit_only = -1;

  /// Names the communicator and the rank that it is for. Only that communicator's ranks know it.
  std::uint64_t key;
  /// The id of the worker that sends it.
  std::uint64_t sender;
  std::uint32_t source;
  std::uint16_t channel;
  /// That of its TCP connection at the sender, or 0.
  std::uint16_t port;
  /// The weight of the channel's earlier messages.
  std::uint64_t position;
  /// The same for those that the source has taken from the opposite channel.
  std::uint64_t taken;
  /// All of the message's bytes, or none.
  std::uint64_t enclosed;
  MessageHeader header;
  SendTime sent;
};

/// Nothing unless `fragment` begins with an envelope from one of `ranks` ranks.
inline std::optional<UcxEnvelope> read_envelope(std::span<const std::byte> fragment,
                                                std::size_t ranks) {
  UcxEnvelope envelope{};
  if (fragment.size() < sizeof envelope) return std::nullopt;
  std::memcpy(&envelope, fragment.data(), sizeof envelope);
  const bool valid = envelope.source < ranks && envelope.channel < network_channels &&
                     envelope.enclosed <= UcxEnvelope::most_enclosed &&
                     (envelope.enclosed == 0 || envelope.enclosed == envelope.header.bytes);
  return valid ? std::optional{envelope} : std::nullopt;
}

}  // namespace allfold::transport

// The messages that ranks send each other during set-up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "allfold/error.hpp"
#include "control/identity.hpp"

namespace allfold::control {

/// Changes whenever ranks of different releases could no longer work together.
inline constexpr std::uint64_t protocol_version = 1;

inline constexpr std::size_t max_data_bytes = 16 << 10;
inline constexpr std::size_t max_message_bytes = 20 << 10;

/// The hub's first word to anyone who connects.
struct Challenge {
  std::uint64_t nonce;
};

struct Hello {
  Digest proof;
  std::uint64_t nonce;
  std::uint64_t version;
  std::int32_t size;
  std::int32_t rank;
};

struct Admission {
  Digest proof;
  std::int64_t hub_rank;
};

/// One rank's record, or a run of everybody's.
struct Data {
  std::vector<std::byte> bytes;
};

/// The sender's time is up, and only the hub knows who is missing.
struct Overdue {
  double seconds;
};

struct Failure {
  Error error;
};

using Message = std::variant<Challenge, Hello, Admission, Data, Overdue, Failure>;

std::vector<std::byte> encode(const Message& message);
/// Nothing unless `bytes` is exactly one well-formed message.
std::optional<Message> decode(std::span<const std::byte> bytes);

}  // namespace allfold::control

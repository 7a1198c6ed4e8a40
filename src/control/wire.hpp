// The messages that ranks send each other during set-up and, between hosts, about their state.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "allfold/error.hpp"
#include "control/board.hpp"
#include "control/identity.hpp"

namespace allfold::control {

/// Changes whenever ranks of different releases could no longer work together.
inline constexpr std::uint64_t protocol_version = 2;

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

/// A `Hello` over TCP, where one port serves many ids.
struct Knock {
  Digest place;
  Hello hello;
  std::uint64_t host;
  std::uint64_t process;
};

/// What a meeting's server has learnt from those who knocked.
struct Spread {
  /// Not 0 once they are on more than one host.
  std::int32_t spans_hosts;
  /// A rank in the server's process, or -1.
  std::int32_t server_rank;
};

struct Gone {
  std::int32_t rank;
  /// A `Presence`.
  std::uint32_t presence;
};

/// A rank is about to time out, and asks all for a `Report`.
struct Survey {
  std::uint64_t nonce;
};

/// A rank's last calls, and whom it waits for.
struct Report {
  struct Head {
    std::int32_t rank;
    std::uint32_t calls;
    /// The nonce of the survey that it answers, or 0 if it is for the neighbours alone.
    std::uint64_t survey;
  };

  Head head;
  std::vector<PostedCall> calls;
  std::vector<int> awaited;
};

/// A neighbour has read this much more.
struct Noted {
  std::uint64_t bytes;
};

/// A rank's word on the `shrink` of that number. With number 0, it has given up the `split` that
/// `excluded` counts.
struct Vote {
  std::int32_t rank;
  std::uint32_t shrink;
  /// Checksums: of the ranks that it excludes, and of those that it has been set up with, or 0.
  std::uint64_t excluded;
  std::uint64_t members;
};

using Message = std::variant<Challenge, Hello, Admission, Data, Overdue, Failure, Knock, Spread,
                             Gone, Survey, Report, Noted, Vote>;

std::vector<std::byte> encode(const Message& message);
/// Nothing unless `bytes` is exactly one well-formed message.
std::optional<Message> decode(std::span<const std::byte> bytes);

}  // namespace allfold::control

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
#include "bootstrap/identity.hpp"
#include "health/board.hpp"

namespace allfold::bootstrap {

/// Changes whenever ranks of different releases could no longer work together.
inline constexpr std::uint64_t protocol_version = 4;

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
  std::vector<health::PostedCall> calls;
  std::vector<int> awaited;
};

/// A neighbour has read this much more.
struct Noted {
  std::uint64_t bytes;
};

/// A rank's communicator has failed.
struct RankFailed {
  std::int32_t rank;
  Error error;
};

/// What a rank had finished when it failed or left.
struct Finished {
  struct Head {
    std::int64_t rank;
    std::uint64_t collectives;
  };
  /// Modulo 2^16. There is none for a peer whose count is 0.
  struct Sends {
    std::uint16_t peer;
    std::uint16_t count;
  };

  Head head;
  std::vector<Sends> sends;
};

/// The sender had begun this many collectives when it heard that `rank` had ended.
struct Begun {
  std::int64_t rank;
  std::uint64_t collectives;
};

/// One host has found that another does not answer.
struct Cut {
  std::int32_t finder;
  std::int32_t silent;
};

/// From a rank whose set-up is due to warn, it is empty and asks who is missing. The answer lists
/// those ranks.
struct Late {
  std::vector<int> ranks;
};

using Message =
    std::variant<Challenge, Hello, Admission, Data, Overdue, Failure, Knock, Spread, Gone, Survey,
                 Report, Noted, health::Vote, RankFailed, Finished, Begun, Cut, Late>;

std::vector<std::byte> encode(const Message& message);
/// Nothing unless `bytes` is exactly one well-formed message.
std::optional<Message> decode(std::span<const std::byte> bytes);

}  // namespace allfold::bootstrap

// The messages of bootstrap, and the encoding that gossip uses too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "allfold/error.hpp"
#include "bootstrap/identity.hpp"
#include "util/bytes.hpp"
#include "util/clock.hpp"

namespace allfold::bootstrap {

/// Changes whenever ranks of different releases could no longer work together, along with the
/// version in a unique id.
inline constexpr std::uint64_t protocol_version = 7;

inline constexpr std::size_t max_data_bytes = 16 << 10;
inline constexpr std::size_t max_message_bytes = 20 << 10;
inline constexpr std::size_t max_error_text_bytes = 1536;

constexpr bool is_error_kind(std::uint32_t number) {
  return number <= static_cast<std::uint32_t>(ErrorKind::divergence);
}

PeerLostError lost_in_set_up(int rank);
TimeoutError late_for_set_up(std::vector<int> ranks, Seconds timeout);

/// These take up the rest of a message.
void put_error(std::vector<std::byte>& out, const Error& error);
Error get_error(ByteReader& in);
std::vector<int> get_ranks(ByteReader& in);

/// The listener's first message to anyone who connects.
struct Challenge {
  std::uint64_t nonce;
};

/// The answer to a `Challenge`.
struct Hello {
  /// Selects the id, since one TCP port serves many.
  Digest handler;
  Digest proof;
  std::uint64_t nonce;
  std::uint64_t version;
  std::int32_t size;
  std::int32_t rank;
  std::uint64_t host;
  std::uint64_t process;
};

/// The answer to a valid `Hello`, in which the listener proves that it holds the id too.
struct Admission {
  Digest proof;
  std::uint64_t reserved = 0;
};

/// One rank's record, or a part of the list of all ranks' records. On one host, the key of the
/// `RoundFiles`, with one end of their queue.
struct Data {
  void write(std::vector<std::byte>& out) const { put_items(out, bytes); }
  static Data read(ByteReader& in) { return {in.get_rest<std::vector<std::byte>>(max_data_bytes)}; }

  std::vector<std::byte> bytes;
};

/// What the server knows about its clients. It is sent on admission and after every change.
struct ServerStatus {
  bool operator==(const ServerStatus&) const = default;

  /// Not 0 once the ranks are known to be on more than one host.
  std::int32_t spans_hosts = 0;
  /// A rank in the server's process, or -1.
  std::int16_t server_rank = -1;
  /// The first rank that has disconnected and has not come back, or -1.
  std::int16_t lost_rank = -1;
};

/// From a client to the server.
enum class ClientNotice : std::uint8_t {
  /// All ranks have found each other on one host, so this client's leaving is no loss.
  met_on_host,
  /// Bootstrap ends with the next round.
  last_round,
};

/// The client's time is up, and only the server knows who is missing.
struct Overdue {
  double seconds;
};

/// A client that is due to warn sends an empty list. The server answers with the missing ranks.
struct LateRanks {
  void write(std::vector<std::byte>& out) const { put_items(out, ranks); }
  static LateRanks read(ByteReader& in) { return {get_ranks(in)}; }

  std::vector<int> ranks;
};

struct SetUpFailure {
  void write(std::vector<std::byte>& out) const { put_error(out, error); }
  static SetUpFailure read(ByteReader& in) { return {get_error(in)}; }

  Error error;
};

/// The request of secret_check.hpp. It shows whether two secrets are equal, and nothing else.
struct SecretProof {
  Digest job;
  Digest proof;
  std::uint64_t nonce;
  std::uint64_t user;
  std::int32_t rank;
  std::uint32_t source;
};

/// The answer. Its sender is not authenticated, so it carries no text for the user to read.
struct SecretAnswer {
  Digest job;
  std::uint32_t is_same;
  std::uint32_t is_refused;
  std::int32_t rank;
  std::uint32_t source;
};

/// An `Address` tells a client where the server sees it.
///
/// The server tells ranks that their releases differ. So every release keeps the index and the
/// layout of `Challenge`, `Hello`, `Admission`, `Data`, `ServerStatus` and `SetUpFailure`.
using Message = std::variant<Challenge, ClientNotice, Admission, Data, Overdue, SetUpFailure, Hello,
                             ServerStatus, Address, LateRanks, SecretProof, SecretAnswer>;

/// A message is its index in the variant, in one byte, and then its body. A body is copied as it
/// is, unless it has `write` and `read`.
template <class... Bodies>
std::vector<std::byte> encode(const std::variant<Bodies...>& message) {
  std::vector<std::byte> out{static_cast<std::byte>(message.index())};
  const auto put_body = [&]<class Body>(const Body& body) {
    if constexpr (requires { &Body::write; }) {
      body.write(out);
    } else {
      put(out, body);
    }
  };
  std::visit(put_body, message);
  return out;
}

/// Nothing unless `bytes` is exactly one well-formed message.
template <class Variant, std::size_t Index = 0>
std::optional<Variant> decode(std::span<const std::byte> bytes) {
  if constexpr (Index == std::variant_size_v<Variant>) {
    return std::nullopt;
  } else {
    if (bytes.empty() || bytes.front() != std::byte{Index})
      return decode<Variant, Index + 1>(bytes);
    using Body = std::variant_alternative_t<Index, Variant>;
    ByteReader in(bytes.subspan(1));
    std::optional<Variant> message;
    if constexpr (requires { &Body::write; }) {
      message.emplace(Body::read(in));
    } else {
      message.emplace(in.get<Body>());
    }
    if (in.flaw() != nullptr || !in.unread().empty()) return std::nullopt;
    return message;
  }
}

/// A rank whose record has another size counts as lost.
template <class Record>
Record record_as(const std::vector<std::span<const std::byte>>& records, int rank) {
  if (records[rank].size() != sizeof(Record)) throw lost_in_set_up(rank);
  Record record{};
  std::memcpy(static_cast<void*>(&record), records[rank].data(), sizeof record);
  return record;
}

template <class Record>
std::vector<Record> records_as(const std::vector<std::span<const std::byte>>& records) {
  std::vector<Record> all(records.size());
  for (int rank = 0; rank < std::ssize(all); ++rank) all[rank] = record_as<Record>(records, rank);
  return all;
}

}  // namespace allfold::bootstrap

// The messages between managers. The readers trust nothing, and throw MismatchError.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "keyed/request.hpp"
#include "util/bytes.hpp"

namespace allfold::keyed {

inline constexpr std::int32_t protocol_version = 1;

/// A sender starts a new message once one is longer than this. A record is under 128 KiB.
inline constexpr std::size_t usual_message_limit = 1 << 20;
inline constexpr std::size_t message_limit = 2 * usual_message_limit;

/// What every rank contributes to the all-gather of the bootstrap.
struct NodeHello {
  std::int32_t version;
  /// The lowest rank on the same node.
  std::int32_t leader;
};

/// The ranks of each node.
std::vector<std::vector<int>> read_hellos(std::span<const NodeHello> hellos);

/// From a node to the coordinator, about one use of a key.
struct NodeReport {
  enum class Readiness : std::uint8_t { filling, ready, failed };

  std::uint64_t ticket = 0;
  std::string key;
  Readiness state = Readiness::filling;
  /// Whether no report has had this ticket before.
  bool first = false;
  /// The timeout in seconds, if it has passed; else 0.
  double overdue = 0;
  /// One of these three, by `state`.
  std::vector<int> present{};
  CollectiveRequest request{};
  Fault fault{};
};

/// From the coordinator to a node. Each ticket gets one.
struct Response {
  enum class Action : std::uint8_t {
    run,     ///< Adds the use to the next batch.
    launch,  ///< Ends that batch. It has no ticket.
    fail,
  };

  Action action = Action::launch;
  std::uint64_t ticket = 0;
  /// For `run`.
  int root = nobody;
  /// For `fail`.
  std::string key{};
  Fault fault{};
};

using Bytes = std::vector<std::byte>;

void write(Bytes& message, const NodeReport& report);
void write(Bytes& message, const Response& response);
void write(Bytes& message, const Fault& fault);

/// Each takes one record off the front of `message`.
NodeReport read_report(ByteReader& message);
Response read_response(ByteReader& message);
Fault read_fault(ByteReader& message);

[[noreturn]] void refuse_message(std::string_view flaw);

}  // namespace allfold::keyed

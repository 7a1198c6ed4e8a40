// How far a rank got before its communicator failed.
#pragma once

#include <cstdint>
#include <vector>

#include "core/signature.hpp"

namespace allfold {

struct Position {
  /// The collectives that finished, replays of graphs included.
  std::uint64_t collectives = 0;
  /// The messages that finished, by peer.
  std::vector<std::uint64_t> sent;
  std::vector<std::uint64_t> received;
  /// The number of the first call that did not finish, or 0 if all did.
  std::uint64_t failed_call = 0;
  /// The first collective that did not finish; its kind is `none` if all did.
  Signature failed_collective{};

  static Position start(int ranks) {
    return {.sent = std::vector<std::uint64_t>(ranks),
            .received = std::vector<std::uint64_t>(ranks)};
  }
  /// Adds a call that has finished.
  void count(CallKind kind, int peer) {
    ++(kind == CallKind::send ? sent[peer] : kind == CallKind::recv ? received[peer] : collectives);
  }
};

}  // namespace allfold

// How far a rank's calls have come on the device. Only its own kernels write this, and only they
// can: the host does not see a graph's replays.
#pragma once

#include <cstdint>

#include "base/signature.hpp"
#include "protocol/team.hpp"

namespace allfold::protocol {

/// Counts calls that run one after another: a rank's collectives, or its messages to or from a
/// peer.
struct Tally {
  /// The teams that share a call add this much between them, each when it has finished or given up.
  static constexpr std::uint64_t unit = std::uint64_t{1} << 16U;

  std::uint64_t ended;
  /// Which call was the first to fail, counted from 1, or 0. Its number and signature follow.
  std::uint64_t first_failed;
  std::uint64_t call;
  Signature signature;

  [[nodiscard]] constexpr std::uint64_t finished() const {
    return first_failed != 0 ? first_failed - 1 : ended / unit;
  }
};

/// It starts as zeroes.
struct Progress {
  /// Set by a team that gives up. From then on the rank sends nothing, since its buffers may hold
  /// what a failed call left there.
  alignas(128) std::uint64_t failed;
  /// Set once a team that gave up has waited in vain for the others of its call.
  std::uint64_t impatient;
  /// In the first rank's region: the replayed collectives that one kernel ran for all ranks.
  alignas(128) std::uint64_t fused;
  Tally collectives;
  Tally sends[max_ranks];
  Tally receives[max_ranks];
};

}  // namespace allfold::protocol

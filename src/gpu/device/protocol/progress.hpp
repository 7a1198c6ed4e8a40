// How far a rank's calls have come on the device. Only its own kernels write this, and only they
// can: the host does not see a graph's replays.
#pragma once

#include <cstdint>

#include "core/signature.hpp"
#include "gpu/device/protocol/block.hpp"

namespace allfold::protocol {

/// Counts calls that run one after another: a rank's collectives, or its messages to or from a
/// peer.
struct CallCounter {
  /// The blocks that share a call add this much to `arrivals` between them.
  static constexpr std::uint64_t unit = std::uint64_t{1} << 16U;

  std::uint64_t begun;
  /// The barrier between calls that share a kernel.
  std::uint64_t arrivals;
  /// Which call was the first to fail, counted from 1, or 0. Its number and signature follow.
  std::uint64_t first_failed;
  std::uint64_t call;
  Signature signature;

  /// While no kernel runs.
  [[nodiscard]] constexpr std::uint64_t finished() const {
    return first_failed != 0 ? first_failed - 1 : begun;
  }
};

/// It starts as zeroes.
struct DeviceProgress {
  /// Set once a block that gave up has closed the rank's epochs. From then on the rank sends
  /// nothing, since its buffers may hold what a failed call left there.
  alignas(128) std::uint64_t failed;
  /// In the first rank's region: the replayed collectives that one kernel ran for all ranks.
  alignas(128) std::uint64_t single_launch;
  CallCounter collectives;
  CallCounter sends[max_ranks];
  CallCounter receives[max_ranks];
};

}  // namespace allfold::protocol

// Host memory through which a rank's kernels and its watchdog talk. Only a wait that has already
// lasted touches it, so it costs a healthy call nothing.
#pragma once

#include <cstdint>

#include "core/signature.hpp"
#include "gpu/device/protocol/block.hpp"
#include "gpu/device/protocol/scratch.hpp"

namespace allfold::protocol {

/// A call's serial number travels in its signature, so that a call which meets another of the same
/// shape is a disagreement. Eager and captured calls are numbered apart: a replay repeats the
/// number of its capture.
struct Serial {
  static constexpr Serial make(std::uint64_t number, bool captured) {
    return {static_cast<std::uint32_t>(number << 1U | (captured ? 1U : 0U))};
  }

  [[nodiscard]] constexpr std::uint32_t number() const { return bits >> 1U; }
  [[nodiscard]] constexpr bool is_captured() const { return (bits & 1U) != 0; }
  /// Mixes it into a signature, or takes it out again. The kind, type and operator stay readable.
  [[nodiscard]] constexpr Signature toggled(const Signature& signature) const {
    return {signature.word ^ std::uint64_t{bits} << 32U, signature.count};
  }

  std::uint32_t bits;
};

/// What a thread that waits for one peer says about it.
struct StallReport {
  /// 0 if no thread waits. It grows for as long as the kernel runs.
  std::uint64_t waited_nanoseconds;
  std::uint64_t call;
  /// As it travels, with the bits of a `Serial` mixed in.
  Signature signature;
  std::uint64_t serial;
  /// Set, after `theirs`, if the peer has made a different call.
  std::uint64_t disagrees;
  Signature theirs;
};

struct alignas(128) Mailbox {
  /// Collectives, sends and receives can wait for the same peer at once.
  static constexpr int activities = 3;
  static constexpr int activity(CallKind kind) {
    return kind == CallKind::send ? 1 : kind == CallKind::recv ? 2 : 0;
  }

  /// Set by the host once the communicator's failure is on record; every wait then gives up.
  std::uint64_t stop;
  /// While the host leaves this set, a kernel whose call has failed does not end, and says so.
  std::uint64_t hold;
  std::uint64_t holding;
  /// A wait gives up by itself after this long, in case the host is stopped, and says so.
  std::uint64_t limit_nanoseconds;
  std::uint64_t expired_call;
  /// A call that found an earlier one still running.
  std::uint64_t overlapping_call;
  /// The latest call whose zero-copy offer some peer could not match.
  std::uint64_t declined_call;
  /// For the check for NaN and infinity: how many reductions' inputs have been scanned. The first
  /// that holds one is described before that, with its `NonFiniteElement` last.
  std::uint64_t scans;
  std::uint64_t failed_scan;
  std::uint64_t scanned_call;
  Signature scanned_signature;
  std::uint64_t non_finite;

  /// For time-sliced processes: the hop that this rank has reached, in which call, and
  /// a word that is 1 once all ranks have, which the stream waits for in place of a kernel.
  std::uint64_t arrived;
  StallReport parked;
  std::uint64_t gate;

  StallReport stalls[activities][max_ranks];
};

/// One rank's end of one call.
struct Endpoint {
  GpuScratch scratch;
  /// One for each rank.
  Mailbox* mailboxes;
  std::uint64_t call;
  /// With `serial` mixed in.
  Signature signature;
  int rank;
  /// Whether the scratch memory is shared beyond this GPU.
  bool system_scope;
  bool time_sliced;
  bool spans_hosts = false;
  Serial serial{};
  /// For a call in a burst, the number of its `ReadyMark`. Otherwise 0.
  std::uint32_t mark = 0;
  /// This communicator's word in `WaitLogHead::keys`.
  std::uint32_t* key = nullptr;
  /// As `LaunchCount::weight`.
  std::uint64_t replay_weight = 0;

  [[nodiscard]] constexpr int ranks() const { return static_cast<int>(scratch.geometry().ranks); }
  [[nodiscard]] constexpr Mailbox& mailbox() const { return mailboxes[rank]; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE DeviceProgress& progress() const {
    return scratch.progress(rank);
  }
  /// Counts from this rank, so that ranks do not all address the same peer at once.
  [[nodiscard]] constexpr int peer_at(int distance) const {
    return rank + distance - (rank + distance < ranks() ? 0 : ranks());
  }
};

}  // namespace allfold::protocol

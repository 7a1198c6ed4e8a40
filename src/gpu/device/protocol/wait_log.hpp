// How kernels tell the host of their longer waits, for its statistics. A call that does not wait
// only stores one word.
//
// All of a global rank's communicators on a GPU share one log. Each record says which collective
// each of them comes to next, so the host knows which calls a wait has held up, even in a replay.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/record_ring.hpp"
#include "gpu/device/protocol/wait.hpp"

namespace allfold::protocol {

/// How many communicators share a log.
inline constexpr std::uint32_t wait_log_keys = 16;

struct WaitSource {
  /// The communicator's place among the keys.
  std::uint16_t key_index;
  /// The other end of a message, or -1. Unless it `is_remote`, it has its number on the host.
  std::int16_t peer;
  std::uint16_t is_remote;
  std::uint16_t is_replayed;
  /// As `Endpoint::mark`.
  std::uint32_t mark;
  /// 0, unless the record is of a `ReadyMark` and no wait.
  std::uint32_t burst;
};

struct WaitRecord {
  /// On the GPU's clock.
  std::uint64_t begin, end;
  /// For a collective across hosts: its number, and when the one before it ended. Otherwise 0.
  std::uint64_t collective, previous_end;
  WaitSource source;
  ReplayCounts replays;
  std::uint32_t keys[wait_log_keys];
};
using WaitRing = RecordRing<WaitRecord, 4096>;

/// In GPU memory.
struct alignas(128) WaitLogHead {
  /// For each communicator, the epoch at which its first channel's last call ended. Across hosts
  /// it is the number of its last collective.
  std::uint32_t keys[wait_log_keys];
  std::uint64_t records;
  WaitRing* ring;
};

/// Across hosts, a collective is logged if this many nanoseconds have passed since the previous
/// one ended, and a message if it takes that long.
inline constexpr std::uint64_t shortest_logged_period = 200'000;

/// For one thread, as a wait ends. The arguments are as in `WaitRecord`.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void log_wait(T& block, const Endpoint& at, std::uint64_t begin, int peer,
                                  bool is_remote = false, std::uint64_t collective = 0,
                                  std::uint64_t previous_end = 0) {
  const bool is_message = is_point_to_point(at.signature.kind());
  // There the whole call is timed, and not its hops.
  if (at.spans_hosts && !is_message && collective == 0) return;
  const auto address = reinterpret_cast<std::uintptr_t>(at.key);
  auto& head = *reinterpret_cast<WaitLogHead*>(at.key - address % sizeof(WaitLogHead) / 4);
  WaitRing::RecordWriter<T> record(block, *head.ring, block.fetch_add(head.records, 1));
  record.add(begin, block.nanoseconds());
  record.add(collective, previous_end);
  record.add(WaitSource{static_cast<std::uint16_t>(at.key - head.keys),
                        static_cast<std::int16_t>(is_message ? peer : -1), is_remote,
                        at.serial.is_captured(), at.mark, 0});
  record.add(block.peek(reinterpret_cast<const Vector&>(at.progress().replays)));
  const auto* const keys = reinterpret_cast<const Vector*>(head.keys);
  ALLFOLD_KEEP_LOOP
  for (std::uint32_t i = 0; i < wait_log_keys * sizeof(std::uint32_t) / sizeof(Vector); i += 2) {
    const Vector first = block.peek(keys[i]);
    const Vector second = block.peek(keys[i + 1]);
    record.add(first);
    record.add(second);
  }
  record.finish();
}

/// A kernel on the stream that makes a call's input, which logs when that is ready. The call's own
/// kernel cannot tell, since it may start much later, behind the earlier calls of its burst.
struct ReadyMark {
  WaitLogHead* head;
  WaitSource source;
};

/// For one thread.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void log_ready(T& block, const ReadyMark& mark) {
  const std::uint64_t now = block.nanoseconds();
  mark.head->ring->post(block, block.fetch_add(mark.head->records, 1),
                        {now, now, 0, 0, mark.source, {}, {}});
}

// A GPU loses a tenth of a microsecond at each jump over unusual code. So a wait has one unusual
// branch, which holds all that follows a brief one.

/// As `wait_for`, after `wait_briefly` has failed. If it `is_logged`, it goes into the log.
template <ThreadBlock T, class Ready>
ALLFOLD_HOST_DEVICE bool wait_longer(T& block, const Endpoint& at, int peer, bool is_logged,
                                     const Ready& ready) {
  const std::uint64_t begin = T::logs_waits ? block.nanoseconds() : 0;
  if (!wait_for(block, at, peer, ready)) return false;
  if constexpr (T::logs_waits) {
    if (is_logged) log_wait(block, at, begin, peer);
  }
  return true;
}

template <ThreadBlock T, class Ready>
ALLFOLD_HOST_DEVICE bool wait_and_log(T& block, const Endpoint& at, int peer, bool is_logged,
                                      const Ready& ready) {
  if (wait_briefly<T, true>(ready)) [[likely]]
    return true;
  return wait_longer(block, at, peer, is_logged, ready);
}

// For a wait in a collective that the first thread of the first channel logs for its whole block.

template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void begin_block_wait(T& block, const Endpoint& at, int channel) {
  if constexpr (T::logs_waits) {
    if (channel == 0 && block.thread() == 0)
      block.write(at.progress().waiting_since, block.nanoseconds());
  }
}

template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void log_block_wait(T& block, const Endpoint& at, int channel) {
  if constexpr (T::logs_waits) {
    if (channel == 0 && block.thread() == 0)
      log_wait(block, at, block.read(at.progress().waiting_since), -1);
  }
}

/// Where a kernel counts its call. The weight is 1 more than its bytes, or 0 outside a graph.
struct LaunchCount {
  ReplayCounts* counts;
  std::uint64_t weight;
};

/// For one thread, once in each call.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void count_replay(T& block, const LaunchCount& count) {
  if (count.weight == 0) return;
  block.add(count.counts->calls, 1);
  block.add(count.counts->bytes, count.weight - 1);
}

}  // namespace allfold::protocol

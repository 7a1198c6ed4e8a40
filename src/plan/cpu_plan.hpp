// How a CPU communicator runs a call. It depends only on what all ranks agree on, so all choose
// alike, and it never changes a result.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>

#include "allfold/options.hpp"
#include "core/call.hpp"
#include "core/tuning.hpp"
#include "util/math.hpp"

namespace allfold::plan {

/// Whose processors all the ranks run on. Their caches pass lines to each other in different ways.
enum class CpuVendor : std::uint8_t { other, intel, amd };

struct CpuTopology {
  int ranks = 1;
  /// There are more ranks than cores, so every round costs context switches.
  bool oversubscribed = false;
  CpuVendor vendor = CpuVendor::other;
  Choice forced{};
  Thresholds thresholds{};
};

struct CpuPlan {
  /// `direct` means zero-copy: each rank exports its buffers if it can, and stages them if not.
  Choice choice;
  /// Bytes that a round carries from one rank to another when they are staged.
  std::size_t step = 0;
};

/// Steps and copies work in these. The layout of shared memory follows the machine
/// (util/cache_line.hpp).
inline constexpr std::size_t shortest_cache_line = 64;
/// What fits beside and behind a round's flag.
inline constexpr std::size_t cpu_ll_capacity = 4096 - 32;
/// A step between ranks that have all exported their buffers. It bounds the time to notice an
/// abort.
inline constexpr std::size_t cpu_direct_step = 4 << 20;

/// What a rank can stage for all others in a round.
constexpr std::size_t cpu_slot_bytes(int ranks) {
  return std::min<std::size_t>(ranks * (std::size_t{256} << 10U), 1 << 20);
}

/// What one rank can stage for one other in a round.
constexpr std::size_t cpu_mailbox_bytes(int ranks) {
  return round_down(cpu_slot_bytes(ranks) / ranks, shortest_cache_line);
}

/// The longest part of a staged message. Between two cores longer parts copy faster. Among more
/// ranks, they crowd the caches.
constexpr std::size_t cpu_block_bytes(const CpuTopology& topology) {
  return std::size_t{topology.ranks == 2 && !topology.oversubscribed ? 128U : 32U} << 10U;
}

/// Whether an all-reduce writes a copy for each peer, where one for all would do. A line with one
/// reader can change direction (cpu/scratch.hpp). Between AMD's caches that is worth several
/// copies.
constexpr bool cpu_prefers_mailboxes(const CpuTopology& topology) {
  return topology.ranks == 2 ||
         (topology.vendor == CpuVendor::amd && topology.ranks > 2 && topology.ranks <= 8);
}

/// Whether a one-shot stages in the mailboxes.
constexpr bool cpu_one_shot_is_addressed(CallKind kind, const CpuTopology& topology) {
  return scatters(kind) || (is_reduction(kind) && is_among_all(kind) && topology.ranks > 2 &&
                            cpu_prefers_mailboxes(topology));
}

/// How much of a broadcast of `bytes` its receivers wait for at a time, if a step is that long.
std::size_t cpu_broadcast_chunk(std::size_t bytes, const CpuTopology& topology);

/// Whether a collective whose pieces have `bytes` is zero-copy if it can be.
bool cpu_is_worth_zero_copy(std::size_t bytes, const CpuTopology& topology);

/// `bytes` is the most that one rank has for another; an uneven all-to-all, whose ranks do not
/// know that, ignores it.
CpuPlan plan_cpu(CallKind kind, std::size_t bytes, const CpuTopology& topology);

/// The room that a piece takes in a packet, where the next one must be aligned for any type.
constexpr std::size_t cpu_packed_bytes(std::size_t bytes) { return round_up(bytes, 8); }

/// A call with fewer bytes than this takes one round of `ll`, or is a short, staged message.
std::size_t cpu_short_limit(CallKind kind, const CpuTopology& topology);

/// For a call with parts, which is always staged. Its `step` is in elements.
CpuPlan plan_cpu_parts(const Call& call, const CpuTopology& topology);

/// The plan of an all-reduce with RMSNorm in which each rank normalizes only its own rows. Nothing
/// if every rank is to normalize all of them.
std::optional<CpuPlan> plan_cpu_own_rows(const FusedNorm& norm, const CpuTopology& topology);

/// Whether a piece of `bytes` that should be zero-copy, but that the peers cannot map, is to be
/// copied by the kernel (CMA) rather than staged. Each sender decides for itself; it is busy if it
/// has an output to write too.
bool cpu_uses_single_copy(CallKind kind, std::size_t bytes, bool sender_is_busy,
                          const CpuTopology& topology);
/// Whether that could be so for any call.
bool cpu_may_use_single_copy(const CpuTopology& topology);

/// Whether a send of `bytes` is zero-copy if it can be.
bool cpu_send_is_zero_copy(std::size_t bytes, const CpuTopology& topology);

}  // namespace allfold::plan

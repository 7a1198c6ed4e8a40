// The memory through which a rank's kernels have the proxy move bytes between hosts.
//
// A block puts its requests in the queue of a connection, and the proxy counts them off in the
// block's slot as they finish. A request says all that the proxy needs to know, and every counter
// is on the GPU, so a graph's replay needs nothing from the host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/protocol/mailbox.hpp"
#include "plan/gpu_geometry.hpp"

namespace allfold::protocol {

/// A slot is a buffer for transfers and a count of them, which one block at a time uses. There is
/// one for each lane of a collective, and then this many for sends and as many for receives.
inline constexpr int message_slots = 16;
inline constexpr int proxy_slots = plan::most_gpu_lanes + 2 * message_slots;

constexpr int first_slot_for(CallKind kind) {
  return is_point_to_point(kind)
             ? plan::most_gpu_lanes + (kind == CallKind::send ? 0 : message_slots)
             : 0;
}

/// One transfer.
struct alignas(16) TransferRequest {
  /// The call's, with `serial` mixed in.
  Signature signature;
  std::uint64_t call;
  /// As `plan::Length::total`.
  std::uint64_t total;
  /// In the rank's network memory.
  std::uint32_t offset;
  std::uint32_t bytes;
  Serial serial;
  std::uint16_t peer;
  std::uint8_t slot;
  std::uint8_t lane : 6;
  bool sends : 1;
  /// Whether that is the network memory on the GPU, and not the one in the host.
  bool on_gpu : 1;
};

struct alignas(64) PostedRequest {
  TransferRequest request;
  /// One more than the entry's position, once the request is there.
  std::uint64_t ticket;
};

/// A word that one side polls, in a cache line of its own.
struct alignas(128) PolledWord {
  std::uint64_t value;
};

/// In pinned host memory, and zeroes at first.
struct ProxyMailbox {
  static constexpr std::uint32_t queue_entries = 1024;

  static constexpr std::size_t bytes_for(int ranks) {
    return sizeof(ProxyMailbox) + 2 * ranks * sizeof(std::uint64_t);
  }

  /// How many sends to, or receives from, a rank on another host have succeeded. These follow.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint64_t& finished_messages(CallKind kind, int peer) {
    return reinterpret_cast<std::uint64_t*>(this + 1)[2 * peer + (kind == CallKind::send ? 0 : 1)];
  }

  // The proxy writes these: the requests that have finished, and those that it has taken.
  PolledWord done[proxy_slots];
  PolledWord taken[plan::most_connections];
  /// For time-sliced processes: a word that is 1 while no request is unfinished, which the stream
  /// waits for in place of a kernel.
  PolledWord gate;

  // Kernels write the rest. `running` is about the latest collective to begin.
  std::uint64_t begun_collectives;
  std::uint64_t finished_collectives;
  StallReport running;
  PostedRequest queues[plan::most_connections][queue_entries];
};

/// In the rank's scratch memory, and zeroes at first. Only its own kernels use it.
struct ProxyCursors {
  struct alignas(128) QueueCursor {
    std::uint64_t reserved;
    /// A copy of the proxy's count, which is read again only when the queue looks full.
    std::uint64_t taken;
  };
  struct SlotCursor {
    /// Keeps the messages of two kernels apart, as epochs do their collectives.
    EpochCell lock;
    std::uint64_t posted;
    /// In a call's first slot: the blocks that have ended their shares of it.
    std::uint64_t ended;
  };

  static constexpr std::size_t bytes_for(int ranks) {
    return sizeof(ProxyCursors) + 2 * ranks * sizeof(CallCounter);
  }

  /// For a rank on another host. These follow.
  [[nodiscard]] ALLFOLD_HOST_DEVICE CallCounter& messages(CallKind kind, int peer) {
    return reinterpret_cast<CallCounter*>(this + 1)[2 * peer + (kind == CallKind::send ? 0 : 1)];
  }

  QueueCursor queues[plan::most_connections];
  SlotCursor slots[proxy_slots];
};

/// What a rank's kernels need in order to run schedules.
struct ProxyEndpoint {
  /// Where a slot's buffer starts in the network memory.
  [[nodiscard]] constexpr std::uint32_t network_at(int slot) const {
    if (slot < plan::most_gpu_lanes) return slot * network_bytes;
    return lanes * network_bytes + (slot - plan::most_gpu_lanes) * message_bytes;
  }

  ProxyMailbox* mailbox;
  ProxyCursors* cursors;
  std::byte* network;
  /// Null unless the NIC can reach the GPU's memory.
  std::byte* network_on_gpu;
  std::byte* scratch;
  // As in `plan::LaneLimits`.
  std::uint32_t staging_bytes, scratch_bytes, network_bytes, message_bytes;
  std::uint16_t lanes, connections;
  /// In the communicator.
  std::uint16_t rank, ranks;
  /// How many of a queue's entries are used, a power of two.
  std::uint32_t queue_entries = ProxyMailbox::queue_entries;
};

}  // namespace allfold::protocol

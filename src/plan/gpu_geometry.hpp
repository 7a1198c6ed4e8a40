// The sizes of the parts of a GPU rank's scratch memory. gpu/device/protocol/scratch.hpp says what
// is in each.
#pragma once

#include <cstddef>
#include <cstdint>

namespace allfold::plan {

/// The most ranks in a communicator on the GPUs of one host.
inline constexpr int max_gpu_ranks = 64;
/// The most for which a thread can hold a vector of each in registers.
inline constexpr int register_ranks = 8;
/// What one thread loads or stores at once.
inline constexpr std::size_t vector_bytes = 16;
/// An LL128 line is a vector from each of this many lanes of a warp. The last holds the epoch.
inline constexpr std::uint32_t ll128_lanes = 8;
inline constexpr std::uint32_t ll128_line_bytes = ll128_lanes * vector_bytes;
inline constexpr std::uint32_t ll128_data_bytes = ll128_line_bytes - vector_bytes;
/// The shared memory in which a thread block unpacks one hop's packets from all peers.
inline constexpr std::size_t unpacked_bytes = 16384;
/// The LL kernels have a thread for each vector of this many bytes.
inline constexpr std::size_t most_packet_bytes = 4096;

/// Across hosts: the most lanes of a call, and the most connections from one rank to another.
inline constexpr int most_gpu_lanes = 16;
inline constexpr int most_connections = 4;

/// Sizes that all ranks agree on. Everything comes in twos, which epochs use in turn.
struct Geometry {
  /// In an inbox, this many vectors of headers come before the data.
  static constexpr std::uint32_t data_at = 8;
  // The sizes of the device's structures, which scratch.hpp asserts.
  static constexpr std::size_t epoch_cell_bytes = 128;
  static constexpr std::size_t queue_control_bytes = 512;
  static constexpr std::size_t progress_bytes = 7552;

  std::uint32_t ranks;
  /// A collective is split among channels, and channel c of one rank talks only to c of others.
  std::uint32_t channels;
  /// How much a rank can stage on a channel in one hop, for all peers together.
  std::uint32_t slot_bytes;
  /// How much packets can carry to one peer on a channel in one hop.
  std::uint32_t packet_bytes;
  /// How many queues lead from one rank to another.
  std::uint32_t queues;
  std::uint32_t queue_bytes;
  /// How many LL128 lines can go to one peer on a channel in one hop.
  std::uint32_t ll128_lines;

  /// One peer's share of a slot.
  [[nodiscard]] constexpr std::uint32_t piece_bytes() const { return slot_bytes / ranks / 16 * 16; }
  /// How many vectors an inbox takes, each as two 16-byte lines of LL packets.
  [[nodiscard]] constexpr std::uint32_t inbox_vectors() const {
    return (data_at + packet_bytes / 16 + 7) / 8 * 8;
  }
  /// Its length in vectors: the lines of LL packets, and then the LL128 lines.
  [[nodiscard]] constexpr std::uint32_t inbox_lines() const {
    return 2 * inbox_vectors() + ll128_lines * ll128_lanes;
  }

  // Where a region's parts start. Those before its `DeviceProgress` begin filled with the first
  // epoch.
  [[nodiscard]] constexpr std::uint32_t queue_controls_at() const {
    return channels * epoch_cell_bytes;
  }
  [[nodiscard]] constexpr std::uint32_t inboxes_at() const {
    return queue_controls_at() + ranks * queues * queue_control_bytes;
  }
  [[nodiscard]] constexpr std::uint32_t progress_at() const {
    return inboxes_at() + channels * 2 * ranks * inbox_lines() * vector_bytes;
  }
  [[nodiscard]] constexpr std::uint32_t slots_at() const {
    return (progress_at() + progress_bytes + 1023) / 1024 * 1024;
  }
  [[nodiscard]] constexpr std::uint32_t queue_buffers_at() const {
    return slots_at() + channels * 2 * slot_bytes;
  }
  [[nodiscard]] constexpr std::uint32_t region_bytes() const {
    return queue_buffers_at() + ranks * queues * 2 * queue_bytes;
  }

  constexpr bool operator==(const Geometry&) const = default;
};

}  // namespace allfold::plan

// The layout of the memory through which ranks talk. Each rank has a region, and every rank maps
// all of them end to end.
#pragma once

#include <cstddef>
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
  /// Across hosts: when the latest began, on the GPU's clock.
  std::uint64_t began_at;
  /// Which call was the first to fail, counted from 1, or 0. Its number and signature follow.
  std::uint64_t first_failed;
  std::uint64_t call;
  Signature signature;

  /// While no kernel runs.
  [[nodiscard]] constexpr std::uint64_t finished() const {
    return first_failed != 0 ? first_failed - 1 : begun;
  }
};

/// What graphs have replayed.
struct alignas(16) ReplayCounts {
  std::uint64_t calls;
  std::uint64_t bytes;
};

/// How far a rank's calls have come on the device. Only its own kernels write this, and only they
/// can: the host does not see a graph's replays. It starts as zeroes.
struct DeviceProgress {
  /// Set once a block that gave up has closed the rank's epochs. From then on the rank sends
  /// nothing, since its buffers may hold what a failed call left there.
  alignas(128) std::uint64_t failed;
  /// In the first rank's region: the replayed collectives that one kernel ran for all ranks.
  alignas(128) ReplayCounts single_launch;
  ReplayCounts replays;
  /// `collectives` counts each batch of a fused call in two steps. This has those that have
  /// finished, and were not their call's last.
  std::uint64_t extra_batches;
  CallCounter collectives;
  /// On the GPU's clock: when the rank began to wait at its gate or for offers, and across hosts,
  /// when its latest collective ended.
  std::uint64_t waiting_since;
  std::uint64_t last_end;
  /// The `NonFiniteElement` that a scan has found, and how many scans there have been.
  std::uint64_t non_finite;
  std::uint64_t scans;
  /// For a trace: how many stamps there have been, and how many of them began a collective.
  std::uint64_t stamps;
  std::uint64_t stamped_collectives;
  CallCounter sends[max_ranks];
  CallCounter receives[max_ranks];
};

using plan::Geometry;

inline constexpr std::uint32_t header_vectors = sizeof(Header) / sizeof(Vector);
/// An inbox has a header, then another that is an offer (gpu/device/algorithms/zero_copy.hpp), then
/// data, which starts on a cache line.
inline constexpr std::uint32_t offer_at = header_vectors;
inline constexpr std::uint32_t data_at = Geometry::data_at;
static_assert(offer_at + header_vectors <= data_at);

/// Holds the last epoch that a channel or a queue's end has used, below three flags.
struct alignas(128) EpochCell {
  static constexpr std::uint64_t taken = std::uint64_t{1} << 32U;
  /// By any block of the rank that gives up, and by the one that serves the cell.
  static constexpr std::uint64_t closed = std::uint64_t{1} << 33U;
  static constexpr std::uint64_t abandoned = std::uint64_t{1} << 34U;

  std::uint64_t word;
};

/// The control words of a queue from a peer, and of the matching one to it.
struct QueueControl {
  EpochCell sent, received;
  /// The signatures of the chunks in the two buffers, as packets.
  alignas(128) Vector labels[2][2];
  /// The last epoch that the peer has finished reading.
  alignas(128) std::uint64_t credit;
};

static_assert(sizeof(EpochCell) == Geometry::epoch_cell_bytes);
static_assert(sizeof(QueueControl) == Geometry::queue_control_bytes);
static_assert(sizeof(DeviceProgress) == Geometry::progress_bytes);

/// A view of all regions. The first argument of each accessor is the region's owner.
class GpuScratch {
 public:
  GpuScratch() = default;
  GpuScratch(const Geometry& geometry, std::byte* base, std::uint32_t stride)
      : base_(base),
        geometry_(geometry),
        stride_(stride),
        piece_bytes_(geometry.piece_bytes()),
        inbox_vectors_(geometry.inbox_vectors()),
        inbox_lines_(geometry.inbox_lines()),
        inboxes_at_(geometry.inboxes_at()),
        progress_at_(geometry.progress_at()),
        slots_at_(geometry.slots_at()) {}

  [[nodiscard]] constexpr const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] constexpr std::uint32_t inbox_vectors() const { return inbox_vectors_; }
  [[nodiscard]] constexpr std::uint32_t inbox_lines() const { return inbox_lines_; }
  /// From one region to the next.
  [[nodiscard]] constexpr std::uint32_t region_lines() const { return stride_ / sizeof(Vector); }
  /// Stands for all owners at once: the multicast view, if there is one, follows the regions.
  [[nodiscard]] constexpr int everyone() const { return static_cast<int>(geometry_.ranks); }
  [[nodiscard]] constexpr std::byte* region(int owner) const {
    return base_ + std::size_t{stride_} * owner;
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE EpochCell& epoch_cell(int owner, int channel) const {
    return reinterpret_cast<EpochCell*>(region(owner))[channel];
  }
  /// The inboxes of one channel and parity lie end to end.
  [[nodiscard]] ALLFOLD_HOST_DEVICE Vector* inbox(int owner, int channel, std::uint32_t epoch,
                                                  int sender) const {
    const std::uint32_t index = (channel * 2 + epoch % 2) * geometry_.ranks + sender;
    return reinterpret_cast<Vector*>(region(owner) + inboxes_at_) + index * inbox_lines_;
  }
  [[nodiscard]] constexpr std::byte* slot(int owner, int channel, std::uint32_t epoch,
                                          int piece) const {
    return region(owner) +
           (slots_at_ + (channel * 2 + epoch % 2) * geometry_.slot_bytes + piece * piece_bytes_);
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE QueueControl& queue_control(int owner, int peer,
                                                                int queue) const {
    auto* controls = reinterpret_cast<QueueControl*>(region(owner) + geometry_.queue_controls_at());
    return controls[peer * geometry_.queues + queue];
  }
  /// A rank's cells, of channels and of queues, in one row.
  [[nodiscard]] constexpr std::uint32_t epoch_cells() const {
    return geometry_.channels + 2 * geometry_.ranks * geometry_.queues;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE EpochCell& any_epoch_cell(int owner,
                                                              std::uint32_t index) const {
    if (index < geometry_.channels) return epoch_cell(owner, static_cast<int>(index));
    index -= geometry_.channels;
    QueueControl& control = (&queue_control(owner, 0, 0))[index / 2];
    return index % 2 == 0 ? control.sent : control.received;
  }
  /// For a region that has just been filled with the first epoch.
  void clear_epoch_flags(int owner) const {
    for (std::uint32_t cell = 0; cell < epoch_cells(); ++cell)
      any_epoch_cell(owner, cell).word &= EpochCell::taken - 1;
  }

  [[nodiscard]] constexpr std::byte* queue_buffer(int owner, int sender, int queue,
                                                  std::uint32_t epoch) const {
    const std::uint32_t index = (sender * geometry_.queues + queue) * 2 + epoch % 2;
    return region(owner) + (geometry_.queue_buffers_at() + index * geometry_.queue_bytes);
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE DeviceProgress& progress(int owner) const {
    return *reinterpret_cast<DeviceProgress*>(region(owner) + progress_at_);
  }

 private:
  std::byte* base_;
  Geometry geometry_;
  std::uint32_t stride_;
  // Worked out once: a GPU takes long over a division.
  std::uint32_t piece_bytes_, inbox_vectors_, inbox_lines_, inboxes_at_, progress_at_, slots_at_;
};

}  // namespace allfold::protocol

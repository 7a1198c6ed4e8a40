// The layout of a CPU communicator's shared memory. Its size depends on the ranks alone, and a
// page costs nothing until a call touches it.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "bootstrap/bootstrap.hpp"
#include "core/call.hpp"
#include "cpu/coroutine.hpp"
#include "plan/cpu_plan.hpp"

namespace allfold::cpu {

/// Where a peer may read a buffer in place (zero_copy.hpp); 0 if it may not.
using BufferHandle = std::uint64_t;

/// What a rank posts in a round of a collective: one cache line, so that the flag brings the
/// signature with it, and a tiny message too.
struct alignas(64) RoundHeader {
  struct Offer {
    BufferHandle input;
    BufferHandle output;
    /// The most bytes that the rank has for any other.
    std::uint64_t longest;
    BufferHandle residual;
  };

  Counter round;
  Signature signature;
  std::uint64_t scalar;
  union {
    Offer offer;
    /// With the `ll` protocol the data starts here, and runs on past the header.
    std::array<std::byte, 32> packet;
  };
};

/// Numbers the blocks of all ranks (block_pool.hpp): first the long ones, and then the short ones.
using BlockIndex = std::uint32_t;

/// One part of a message from one rank to another.
struct alignas(64) Cell {
  static constexpr BlockIndex in_packet = ~BlockIndex{0};
  /// The packet has the `BufferHandle` of the whole message.
  static constexpr BlockIndex exported = in_packet - 1;

  Counter number;
  Signature signature;
  /// Where the part lies, or one of those two.
  BlockIndex block;
  alignas(8) std::array<std::byte, 96> packet;
};

/// What a receiver tells a sender.
struct alignas(64) Credit {
  /// The number of the last cell that it has emptied.
  Counter emptied;
  /// By place in the ring, the block that it hands back.
  std::array<BlockIndex, 32> blocks;
};

/// What the others need to know to wait for a rank, and to wake it. It rarely changes.
struct WaitStatus {
  /// A futex: 1 while the rank sleeps.
  std::atomic<std::uint32_t> asleep;
  /// The core on which it last waited.
  std::atomic<std::int32_t> core;
  /// 1 once it has given up a call, and so may have reused the buffers that it exported.
  std::atomic<std::uint32_t> has_revoked;
  /// 0 until it asks the others to open its arena (peer_arenas.hpp), and then how many ranks can
  /// read that.
  std::atomic<std::int32_t> arena_readers;
};

class CpuScratch {
 public:
  static constexpr std::size_t most_cells = std::tuple_size_v<decltype(Credit::blocks)>;
  /// How many blocks may be in flight to one peer. More would only crowd the caches.
  static constexpr std::size_t most_blocks_in_flight = 8;
  /// Each rank has this many blocks for the messages that it sends, whatever their receivers.
  static constexpr BlockIndex long_blocks = 256;
  static constexpr BlockIndex short_blocks = 512;
  static constexpr std::size_t short_block_bytes = 2 << 10;

  /// Collective.
  CpuScratch(bootstrap::Bootstrap& bootstrap, const plan::CpuTopology& topology);

  /// How many ranks are asleep, or about to be.
  [[nodiscard]] std::atomic<std::uint32_t>& sleepers() const {
    return *reinterpret_cast<std::atomic<std::uint32_t>*>(base_);
  }
  /// Not 0 once any rank `has_revoked`.
  [[nodiscard]] std::atomic<std::uint32_t>& revocations() const { return (&sleepers())[1]; }
  /// How many ranks have asked the others to open their arenas.
  [[nodiscard]] std::atomic<std::uint32_t>& arena_requests() const { return (&sleepers())[2]; }
  [[nodiscard]] WaitStatus& wait_status(int rank) const {
    return *reinterpret_cast<WaitStatus*>(base_ + (1 + rank) * spacing_);
  }
  /// 1 while the rank reads the buffers of other ranks in its own process.
  [[nodiscard]] std::atomic<std::uint32_t>& reading(int rank) const {
    return *reinterpret_cast<std::atomic<std::uint32_t>*>(base_ + (1 + ranks_ + rank) * spacing_);
  }
  [[nodiscard]] std::size_t cache_line() const { return spacing_ / 2; }

  // Writing a line that another core has read costs a trip to that core. Writing one that this
  // core has just read often costs none. So memory with one reader changes direction each phase.

  /// Each rank has two headers and two slots, which it fills alternately for everyone to read. Two
  /// ranks swap one of each instead: a rank must not read back what it has posted.
  [[nodiscard]] RoundHeader& header(int rank, std::uint64_t round) const {
    return *reinterpret_cast<RoundHeader*>(headers_ + place(rank, round) * header_bytes_);
  }
  [[nodiscard]] std::byte* slot(int rank, std::uint64_t phase) const {
    return slots_ + place(rank, phase) * slot_bytes_;
  }
  /// For what one rank has for one other. It is where `to` wrote to `from` a phase earlier.
  [[nodiscard]] std::byte* mailbox(int from, int to, std::uint64_t phase) const {
    if (phase % 2 != 0) std::swap(from, to);
    return mailboxes_ + (from * ranks_ + to) * mailbox_bytes_;
  }
  /// That every rank but `rank`, which has, has posted the round.
  [[nodiscard]] Condition all_posted(int rank, std::uint64_t round, bool more_follow) const {
    if (ranks_ == 2) return {&header(1 - rank, round).round, round, 1 - rank, 1, 0, more_follow};
    return {&header(0, round).round,
            round,
            0,
            static_cast<int>(ranks_),
            static_cast<std::uint32_t>(2 * header_bytes_),
            more_follow};
  }
  [[nodiscard]] std::byte* packet(int rank, std::uint64_t round) const {
    return reinterpret_cast<std::byte*>(&header(rank, round)) + offsetof(RoundHeader, packet);
  }
  /// In a broadcast, how much of the round's step the root has staged (broadcast_stream.hpp).
  [[nodiscard]] Counter& staged_bytes(int root, std::uint64_t round) const {
    return *reinterpret_cast<Counter*>(&header(root, round) + 1);
  }
  /// In an uneven call, where the rank's input has its piece for each other rank.
  [[nodiscard]] Extent* pieces(int rank, std::uint64_t round) const {
    return reinterpret_cast<Extent*>(&header(rank, round) + 1);
  }

  /// How many cells the ring from one rank to another has. It is a power of two.
  [[nodiscard]] std::size_t cells() const { return cells_; }
  [[nodiscard]] std::size_t place_in_ring(std::uint64_t number) const {
    return number & (cells_ - 1);
  }
  [[nodiscard]] Credit& credit(int from, int to) const {
    return *reinterpret_cast<Credit*>(channel(from, to));
  }
  [[nodiscard]] Cell& cell(int from, int to, std::uint64_t number) const {
    return *reinterpret_cast<Cell*>(channel(from, to) +
                                    (credit_spacings + place_in_ring(number)) * spacing_);
  }

  [[nodiscard]] static BlockIndex first_long_block(int rank) { return rank * long_blocks; }
  [[nodiscard]] BlockIndex first_short_block(int rank) const {
    return ranks_ * long_blocks + rank * short_blocks;
  }
  // Any number is safe in these three.
  [[nodiscard]] bool is_long(BlockIndex index) const { return index < first_short_block(0); }
  /// How many bytes a cell with that `block` carries.
  [[nodiscard]] std::size_t capacity(BlockIndex index) const {
    if (index == Cell::in_packet) return sizeof(Cell::packet);
    return is_long(index) ? long_block_bytes_ : short_block_bytes;
  }
  [[nodiscard]] std::byte* block(BlockIndex index) const {
    if (is_long(index)) return long_blocks_ + index * (long_block_bytes_ + spacing_);
    const std::size_t number =
        std::min<std::size_t>(index - first_short_block(0), ranks_ * short_blocks - 1);
    return short_blocks_ + number * (short_block_bytes + spacing_);
  }

 private:
  /// The room for a credit, as a cell takes one `spacing_`.
  static constexpr std::size_t credit_spacings = divide_up(sizeof(Credit), sizeof(Cell));

  [[nodiscard]] std::size_t place(int rank, std::uint64_t phase) const {
    return ranks_ == 2 ? (rank + phase) % 2 : 2 * rank + phase % 2;
  }
  [[nodiscard]] std::size_t channel_bytes() const { return (credit_spacings + cells_) * spacing_; }
  [[nodiscard]] std::byte* channel(int from, int to) const {
    return channels_ + (from * ranks_ + to) * channel_bytes();
  }

  std::size_t ranks_;
  /// Between what different cores write: two cache lines, as a core that fetches one line may fetch
  /// its neighbour too. Added to a stride, it also spreads the ranks' memory over the cache's sets.
  std::size_t spacing_;
  std::size_t header_bytes_;
  std::size_t slot_bytes_;
  std::size_t mailbox_bytes_;
  std::size_t cells_;
  std::size_t long_block_bytes_;
  std::shared_ptr<bootstrap::SharedMemory> memory_;
  std::byte* base_ = nullptr;
  std::byte* headers_ = nullptr;
  std::byte* slots_ = nullptr;
  std::byte* mailboxes_ = nullptr;
  std::byte* channels_ = nullptr;
  std::byte* long_blocks_ = nullptr;
  std::byte* short_blocks_ = nullptr;
};

}  // namespace allfold::cpu

// One rank's end of its messages with all peers.
//
// Each ordered pair of ranks has a short ring of cells, and a credit that says how far the receiver
// has emptied it. What does not fit in a cell lies in a block from the sender's pool. A sender with
// no block to spare fills cells instead, so one peer that does not receive never blocks another.
//
// Messages stream through a few long blocks, however many peers they go to. The other long blocks
// are spares, for a program that sends to many peers before it receives from any.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/block_pool.hpp"
#include "cpu/copy.hpp"
#include "cpu/scratch.hpp"

namespace allfold::cpu {

struct PeerChannel {
  /// Numbers of cells.
  std::uint64_t sent;
  std::uint64_t credited;
  std::uint64_t received;
  /// How many blocks are in flight to the peer, and a bit for each cell of the ring that has one.
  std::uint32_t blocks = 0;
  std::uint32_t cells_with_blocks = 0;
  bool is_in_holders = false;
  OneWayStager one_way{};
};

/// How strong a message's claim to a long block is.
enum class BlockClaim : std::uint8_t {
  /// Its receive may be far off, so it leaves some blocks for the next kind.
  unmatched,
  /// Its receive has begun, and will soon hand the block back.
  matched,
  /// It can end before its receive begins, and the program may rely on that.
  buffered,
};

class Channels {
 public:
  Channels(const CpuScratch& scratch, int rank, int ranks, std::uint64_t first_epoch);

  [[nodiscard]] PeerChannel& operator[](int peer) { return channels_[peer]; }

  /// Reads the peer's credit only if the ring seems full.
  [[nodiscard]] bool has_free_cell(int peer) {
    if (!seems_full(channels_[peer])) return true;
    collect(peer);
    return !seems_full(channels_[peer]);
  }
  [[nodiscard]] bool seems_full(const PeerChannel& channel) const {
    return channel.sent - channel.credited >= scratch_.cells() ||
           channel.blocks >= CpuScratch::most_blocks_in_flight;
  }

  /// Notes the cells that the peer has emptied, and takes the blocks that came back for them.
  void collect(int peer);

  /// For a message that streams. Among several peers such messages come to use every block for
  /// that, so the first maps them all in one system call, and later ones meet no page fault.
  void map_streaming_blocks();

  /// The pool whose block the peer may have for the start of `bytes`, or null.
  [[nodiscard]] BlockPool* find_pool(int peer, std::size_t bytes, BlockClaim claim);

  /// Copies the start of `bytes` into a block for the peer's next cell, which must be free.
  BlockIndex stage(int peer, BlockPool& pool, const std::byte* from, std::size_t bytes,
                   const Copier& copier);

  /// The block to hand back for one that this rank has emptied.
  BlockIndex trade(BlockIndex emptied) { return pool_of(emptied).trade(emptied); }

 private:
  static constexpr BlockIndex streaming_blocks = 32;

  BlockPool& pool_of(BlockIndex block) {
    if (!scratch_.is_long(block)) return short_;
    return block % CpuScratch::long_blocks < streaming_blocks ? streaming_ : spare_;
  }
  void collect_from_holders();

  const CpuScratch& scratch_;
  int rank_;
  /// By peer.
  std::vector<PeerChannel> channels_;
  BlockPool streaming_;
  BlockPool spare_;
  BlockPool short_;
  bool has_blocks_to_map_;
  /// The peers that may have blocks to hand back.
  std::vector<int> holders_;
};

}  // namespace allfold::cpu

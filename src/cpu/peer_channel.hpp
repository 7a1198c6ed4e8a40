// One rank's end of its messages with one peer.
//
// Each direction has a ring of cells, and a credit that says how far the receiver has emptied it.
// What does not fit in a cell lies in a block. The two ranks trade blocks, because writing one
// that this core has just read is twice as fast as writing one that the other has: a receiver
// that also sends keeps the block that it has emptied, and hands back its coldest.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/copy.hpp"
#include "cpu/scratch.hpp"

namespace allfold::cpu {

class PeerChannel {
 public:
  PeerChannel(int rank, int peer, std::uint64_t first_epoch)
      : sent(first_epoch), credited(first_epoch), received(first_epoch), trades_(rank != peer) {
    for (std::size_t i = 0; i < free_.size(); ++i) free_[i] = (rank < peer ? 0 : free_.size()) + i;
  }

  [[nodiscard]] bool has_free_cell() const {
    return sent - credited < CpuScratch::cells_per_channel;
  }

  /// Notes the cells that the peer has emptied, and takes the blocks that came back for them.
  void collect(const Credit& credit) {
    const std::uint64_t emptied = credit.emptied.load(std::memory_order_acquire);
    for (; credited < emptied && credited < sent; ++credited) {
      const std::size_t place = (credited + 1) % CpuScratch::cells_per_channel;
      if (!has_block_[place]) continue;
      has_block_[place] = false;
      free_[--coldest_ % free_.size()] = credit.blocks[place];
      ++free_count_;
    }
  }

  /// Whether this rank was the last to read the block that it would take next.
  [[nodiscard]] bool has_warm_block() const { return warm_ > 0 || !trades_; }

  /// For cell `sent`. There are more blocks than cells, so one is always free.
  BlockIndex take_block() {
    has_block_[sent % CpuScratch::cells_per_channel] = true;
    if (warm_ > 0) --warm_;
    if (trades_ && wanted_ < CpuScratch::cells_per_channel) ++wanted_;
    return free_[(coldest_ + --free_count_) % free_.size()];
  }

  /// The block to hand back for one that this rank has emptied.
  BlockIndex trade(BlockIndex emptied) {
    if (wanted_ == 0) return emptied;
    --wanted_;
    if (warm_ < free_count_) ++warm_;
    const BlockIndex coldest = free_[coldest_++ % free_.size()];
    free_[(coldest_ + free_count_ - 1) % free_.size()] = emptied;
    return coldest;
  }

  /// Numbers of cells.
  std::uint64_t sent;
  std::uint64_t credited;
  std::uint64_t received;

  OneWayStager one_way;

 private:
  /// A ring, from the block that this rank read longest ago to the one that it read last.
  std::array<BlockIndex, CpuScratch::blocks_per_channel> free_{};
  std::size_t coldest_ = 0;
  std::size_t free_count_ = CpuScratch::blocks_per_channel;
  std::size_t warm_ = 0;
  std::array<bool, CpuScratch::cells_per_channel> has_block_{};
  /// How many blocks it has sent lately without keeping one.
  std::size_t wanted_ = 0;
  bool trades_;
};

}  // namespace allfold::cpu

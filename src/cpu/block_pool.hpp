// The blocks of one size in which a rank can send the parts of its messages, to any peer.
//
// Ranks trade blocks, because writing one that this core has just read is twice as fast as writing
// one that another has: a receiver that also sends keeps the block that it has emptied, and hands
// back one of its own. So each rank always has the same number, counting those in flight.
#pragma once

#include <cstddef>
#include <vector>

#include "cpu/scratch.hpp"

namespace allfold::cpu {

class BlockPool {
 public:
  BlockPool(BlockIndex first, BlockIndex count) : untouched_(first), end_(first + count) {}

  [[nodiscard]] std::size_t available() const {
    return warm_.size() + cold_.size() + (end_ - untouched_);
  }
  /// Whether this rank was the last to read the block that it would take next.
  [[nodiscard]] bool has_warm_block() const { return !warm_.empty(); }

  /// One must be available.
  BlockIndex take() {
    if (wanted_ < CpuScratch::most_blocks_in_flight) ++wanted_;
    return warm_.empty() ? take_cold() : pop(warm_);
  }

  /// For a block that a receiver has handed back.
  void put(BlockIndex block) { cold_.push_back(block); }

  /// The block to hand back for one that this rank has emptied.
  BlockIndex trade(BlockIndex emptied) {
    if (wanted_ == 0 || available() == warm_.size()) return emptied;
    --wanted_;
    warm_.push_back(emptied);
    return take_cold();
  }

 private:
  static BlockIndex pop(std::vector<BlockIndex>& blocks) {
    const BlockIndex block = blocks.back();
    blocks.pop_back();
    return block;
  }
  BlockIndex take_cold() { return cold_.empty() ? untouched_++ : pop(cold_); }

  std::vector<BlockIndex> warm_;
  std::vector<BlockIndex> cold_;
  /// The blocks from here on have never been used, and cost no memory.
  BlockIndex untouched_;
  BlockIndex end_;
  /// How many blocks it has sent lately without keeping one.
  std::size_t wanted_ = 0;
};

}  // namespace allfold::cpu

#include "cpu/channels.hpp"

#include <algorithm>
#include <utility>

#include "util/pages.hpp"

namespace allfold::cpu {

Channels::Channels(const CpuScratch& scratch, int rank, int ranks, std::uint64_t first_epoch)
    : scratch_(scratch),
      rank_(rank),
      channels_(ranks, {first_epoch, first_epoch, first_epoch}),
      streaming_(CpuScratch::first_long_block(rank), streaming_blocks),
      spare_(CpuScratch::first_long_block(rank) + streaming_blocks,
             CpuScratch::long_blocks - streaming_blocks),
      short_(scratch.first_short_block(rank), CpuScratch::short_blocks),
      has_blocks_to_map_(ranks > 2) {}

void Channels::map_streaming_blocks() {
  if (!std::exchange(has_blocks_to_map_, false)) return;
  const BlockIndex first = CpuScratch::first_long_block(rank_);
  populate({scratch_.block(first), scratch_.block(first + streaming_blocks)});
}

BlockPool* Channels::find_pool(int peer, std::size_t bytes, BlockClaim claim) {
  const bool is_short = bytes <= CpuScratch::short_block_bytes;
  BlockPool& pool = is_short ? short_ : streaming_;
  const std::size_t kept =
      is_short || claim == BlockClaim::matched ? 0 : CpuScratch::most_blocks_in_flight;
  // No peer gets more blocks than are left for the others.
  const auto has_enough = [&] { return pool.available() > kept + channels_[peer].blocks; };
  if (has_enough()) return &pool;
  collect_from_holders();
  if (has_enough()) return &pool;
  return claim == BlockClaim::buffered && spare_.available() > 0 ? &spare_ : nullptr;
}

BlockIndex Channels::stage(int peer, BlockPool& pool, const std::byte* from, std::size_t bytes,
                           const Copier& copier) {
  PeerChannel& channel = channels_[peer];
  if (!channel.is_in_holders) holders_.push_back(peer);
  channel.is_in_holders = true;
  ++channel.blocks;
  channel.cells_with_blocks |= 1U << scratch_.place_in_ring(channel.sent + 1);

  const bool is_warm = pool.has_warm_block();
  const BlockIndex block = pool.take();
  bytes = std::min(bytes, scratch_.capacity(block));
  if (is_warm) {
    copier.stage(scratch_.block(block), from, bytes);
  } else {
    channel.one_way.stage(scratch_.block(block), from, bytes);
  }
  return block;
}

void Channels::collect(int peer) {
  PeerChannel& channel = channels_[peer];
  const Credit& credit = scratch_.credit(rank_, peer);
  const std::uint64_t emptied =
      std::clamp(credit.emptied.load(std::memory_order_acquire), channel.credited, channel.sent);
  for (; channel.blocks > 0 && channel.credited < emptied; ++channel.credited) {
    const std::size_t place = scratch_.place_in_ring(channel.credited + 1);
    if ((channel.cells_with_blocks >> place & 1U) == 0) continue;
    const BlockIndex block = credit.blocks[place];
    pool_of(block).put(block);
    channel.cells_with_blocks ^= 1U << place;
    --channel.blocks;
  }
  channel.credited = emptied;
}

void Channels::collect_from_holders() {
  std::erase_if(holders_, [&](int peer) {
    collect(peer);
    PeerChannel& channel = channels_[peer];
    channel.is_in_holders = channel.blocks > 0;
    return !channel.is_in_holders;
  });
}

}  // namespace allfold::cpu

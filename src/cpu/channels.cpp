#include "cpu/channels.hpp"

#include <algorithm>

namespace allfold::cpu {

Channels::Channels(const CpuScratch& scratch, int rank, int ranks, std::uint64_t first_epoch)
    : scratch_(scratch),
      rank_(rank),
      channels_(ranks, {first_epoch, first_epoch, first_epoch}),
      long_(CpuScratch::first_long_block(rank), CpuScratch::long_blocks),
      short_(scratch.first_short_block(rank), CpuScratch::short_blocks) {}

bool Channels::can_spare_block(int peer, std::size_t bytes) {
  // No peer gets more blocks than are left for the others.
  const auto has_enough = [&] { return pool_for(bytes).available() > channels_[peer].blocks; };
  // Looking for used blocks costs little beside a long copy, and keeps the others untouched.
  if (has_enough() && (bytes <= CpuScratch::short_block_bytes || long_.has_used_block()))
    return true;
  collect_from_holders();
  return has_enough();
}

BlockIndex Channels::stage(int peer, const std::byte* from, std::size_t bytes,
                           const Copier& copier) {
  PeerChannel& channel = channels_[peer];
  if (!can_spare_block(peer, bytes)) {
    if (short_.available() <= channel.blocks) return Cell::in_packet;
    bytes = std::min(bytes, CpuScratch::short_block_bytes);
  }
  BlockPool& pool = pool_for(bytes);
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

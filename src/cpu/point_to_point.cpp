// Sends and receives. A message takes at least one cell (channels.hpp), and each has its signature.
#include <cstring>

#include "cpu/copy.hpp"
#include "cpu/engine.hpp"
#include "cpu/waiter.hpp"

namespace allfold::cpu {
namespace {

/// Handed back in place of a block, for an exported buffer that could not be copied. Its sender
/// stages instead.
constexpr BlockIndex copy_refused = 1;

[[gnu::cold]] void fail_on_signature(const CpuEngine& engine, const Call& call, Signature sent) {
  engine.team.fail_mismatch(call.number, call.peer, sent, engine.rank, call.signature);
  engine.team.throw_if_failed();
}

BufferHandle export_send(CpuEngine& engine, const Call& call, std::size_t total,
                         bool receives_too) {
  if (!plan::cpu_send_is_zero_copy(total, engine.topology)) return 0;
  const BufferHandle handle = engine.zero_copy.export_to(call.peer, call.input, total);
  if (handle != 0 || !plan::cpu_uses_single_copy(call.kind, total, receives_too, engine.topology))
    return handle;
  return engine.zero_copy.export_single_copy(call.input, total);
}

/// False if the kernel refused.
bool copy_imported(CpuEngine& engine, const Call& call, const Copier& copier, const Cell& cell,
                   std::size_t total) {
  BufferHandle handle = 0;
  std::memcpy(&handle, cell.packet.data(), sizeof handle);
  for (std::size_t at = 0; at < total; at += plan::cpu_direct_step) {
    const std::size_t bytes = std::min(plan::cpu_direct_step, total - at);
    const ZeroCopy::ReadGuard reading(engine.zero_copy, call, true);
    if (!engine.zero_copy.copy(call.peer, handle, at, bytes, call.output + at, copier))
      return false;
  }
  // A sender that has failed may have reused its buffer meanwhile.
  engine.zero_copy.check_exporters(call);
  return true;
}

/// How many bytes an exchange sends before it starts to receive. Between Intel's cores, a longer
/// lead saves up to a fifth while the buffers are in the caches.
std::size_t lead(const Copier& copier) {
  return std::size_t{is_intel() && !copier.cold() ? 256U : 64U} << 10U;
}

/// Fills the peer's next cell, which must be free. `packet` has `bytes` for the cell itself.
[[gnu::always_inline]] inline void post_cell(CpuEngine& engine, const Call& call, BlockIndex block,
                                             const void* packet, std::size_t bytes) {
  const std::uint64_t number = ++engine.channels[call.peer].sent;
  Cell& cell = engine.scratch.cell(engine.rank, call.peer, number);
  copy_short(cell.packet.data(), static_cast<const std::byte*>(packet), bytes);
  cell.signature = call.signature;
  cell.block = block;
  cell.number.store(number, std::memory_order_release);
  engine.wake(call.peer);
}

/// Posts the next part of what is left from `at` on, and returns its length. Without a `pool`, the
/// part lies in its cell.
[[gnu::always_inline]] inline std::size_t send_part(CpuEngine& engine, const Call& call,
                                                    BlockPool* pool, const Copier& copier,
                                                    std::size_t at, std::size_t left) {
  const std::byte* from = call.input + at;
  const BlockIndex block = pool == nullptr
                               ? Cell::in_packet
                               : engine.channels.stage(call.peer, *pool, from, left, copier);
  const std::size_t bytes = std::min(left, engine.scratch.capacity(block));
  post_cell(engine, call, block, from, block == Cell::in_packet ? bytes : 0);
  return bytes;
}

/// Takes the line away from its last reader now, so that the next send need not wait for that.
[[gnu::always_inline]] inline void reclaim_next_cell(CpuEngine& engine, int peer) {
  const PeerChannel& channel = engine.channels[peer];
  if (!engine.channels.seems_full(channel))
    prefetch_to_write(&engine.scratch.cell(engine.rank, peer, channel.sent + 1));
}

/// Empties the peer's next cell, which has arrived, and returns how many bytes that brought.
[[gnu::always_inline]] inline std::size_t receive_part(CpuEngine& engine, const Call& call,
                                                       const Copier& copier, std::size_t at,
                                                       std::size_t left) {
  const CpuScratch& scratch = engine.scratch;
  const std::uint64_t number = engine.channels[call.peer].received + 1;
  const Cell& cell = scratch.cell(call.peer, engine.rank, number);
  if (cell.signature != call.signature.expected_by(engine.communicator_rank))
    fail_on_signature(engine, call, cell.signature);
  Credit& credit = scratch.credit(call.peer, engine.rank);
  BlockIndex& handed_back = credit.blocks[scratch.place_in_ring(number)];
  const BlockIndex block = cell.block;
  std::size_t bytes = std::min(left, scratch.capacity(block));
  if (block == Cell::in_packet) {
    copy_short(call.output + at, cell.packet.data(), bytes);
  } else if (block == Cell::exported) {
    bytes = copy_imported(engine, call, copier, cell, left) ? left : 0;
    handed_back = bytes == 0 ? copy_refused : 0;
  } else {
    copier.fetch(call.output + at, scratch.block(block), bytes);
    handed_back = engine.channels.trade(block);
  }
  credit.emptied.store(engine.channels[call.peer].received = number, std::memory_order_release);
  engine.wake(call.peer);
  return bytes;
}

}  // namespace

CallCoroutine send(CpuEngine& engine, const Call& call, Receiving receiving) {
  engine.team.check_receiver(call);
  const int peer = call.peer;
  const PeerChannel& channel = engine.channels[peer];
  const Credit& credit = engine.scratch.credit(engine.rank, peer);
  const std::size_t total = call.count * size_of(call.type);
  const Copier copier(call.kind, total, engine.size, false);
  BufferHandle handle = export_send(engine, call, total, receiving == Receiving::yes);
  const std::uint64_t earlier_cells = channel.sent;
  const bool streams =
      total > CpuScratch::most_blocks_in_flight * plan::cpu_block_bytes(engine.topology);
  const bool is_buffered = !streams && receiving != Receiving::yes;
  if (streams && handle == 0) engine.channels.map_streaming_blocks();
  for (std::size_t at = 0;;) {
    while (!engine.channels.has_free_cell(peer)) {
      co_await Condition{&credit.emptied, channel.credited + 1, peer};
      engine.team.throw_if_failed();
    }
    if (handle != 0) {
      post_cell(engine, call, Cell::exported, &handle, sizeof handle);
      co_await Condition{&credit.emptied, channel.sent, peer};
      if (credit.blocks[engine.scratch.place_in_ring(channel.sent)] != copy_refused) break;
      engine.zero_copy.disable_single_copy();
      handle = 0;
      continue;
    }
    const std::size_t left = total - at;
    const BlockClaim claim = channel.credited > earlier_cells ? BlockClaim::matched
                             : is_buffered                    ? BlockClaim::buffered
                                                              : BlockClaim::unmatched;
    BlockPool* const pool =
        left > sizeof(Cell::packet) ? engine.channels.find_pool(peer, left, claim) : nullptr;
    if (pool == nullptr && left > CpuScratch::short_block_bytes &&
        channel.sent > std::max(channel.credited, earlier_cells)) {
      // The receiver's answer may bring a block, and more cells would hardly advance this message.
      co_await Condition{&credit.emptied, channel.credited + 1, peer};
      engine.team.throw_if_failed();
      engine.channels.collect(peer);
      continue;
    }
    at += send_part(engine, call, pool, copier, at, left);
    if (at == total) break;
    if (receiving != Receiving::no && at >= lead(copier)) co_await Yield{};
  }
  reclaim_next_cell(engine, peer);
}

CallCoroutine receive(CpuEngine& engine, const Call& call) {
  engine.zero_copy.prepare_to_import();
  const std::size_t total = call.count * size_of(call.type);
  const Copier copier(call.kind, total, engine.size, false);
  for (std::size_t at = 0;;) {
    co_await engine.next_cell_posted(call.peer);
    at += receive_part(engine, call, copier, at, total - at);
    if (at == total) break;
    co_await Yield{};
  }
}

bool try_send(CpuEngine& engine, const Call& call) {
  engine.team.check_receiver(call);
  const std::size_t bytes = call.count * size_of(call.type);
  Channels& channels = engine.channels;
  if (!channels.has_free_cell(call.peer)) return false;
  BlockPool* pool = nullptr;
  if (bytes > sizeof(Cell::packet)) {
    pool = channels.find_pool(call.peer, bytes, BlockClaim::unmatched);
    if (pool == nullptr) return false;
  }
  send_part(engine, call, pool, Copier{}, 0, bytes);
  reclaim_next_cell(engine, call.peer);
  return true;
}

bool try_receive(CpuEngine& engine, const Call& call) {
  const std::size_t bytes = call.count * size_of(call.type);
  const Condition posted = engine.next_cell_posted(call.peer);
  block_until(engine, call, posted);
  const BlockIndex block = engine.scratch.cell(call.peer, engine.rank, posted.target).block;
  if (block == Cell::exported || engine.scratch.capacity(block) < bytes) return false;
  receive_part(engine, call, Copier{}, 0, bytes);
  return true;
}

}  // namespace allfold::cpu

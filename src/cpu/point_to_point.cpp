// Sends and receives. A message takes at least one cell (peer_channel.hpp), and each has its
// signature.
#include <cstring>

#include "cpu/copy.hpp"
#include "cpu/engine.hpp"

namespace allfold::cpu {
namespace {

/// Handed back in place of a block, for an exported buffer that could not be copied. Its sender
/// stages instead.
constexpr BlockIndex copy_refused = 1;

void check_signature(const CpuEngine& engine, const Call& call, const Signature& sent) {
  if (sent ==
      Signature::make(CallKind::send, call.type, call.op, engine.communicator_rank, call.count))
    return;
  engine.team.fail_mismatch(call.number, call.peer, sent, engine.rank, call.signature);
  engine.team.throw_if_failed();
}

BufferHandle export_send(const CpuEngine& engine, const Call& call, std::size_t total,
                         bool receives_too) {
  if (!plan::cpu_send_is_zero_copy(total, engine.topology)) return 0;
  const BufferHandle handle = engine.zero_copy.export_to(call.peer, call.input, total);
  if (handle != 0 || !plan::cpu_uses_single_copy(call.kind, total, receives_too, engine.topology))
    return handle;
  return engine.zero_copy.export_single_copy(call.input, total);
}

/// False if the kernel refused.
bool copy_imported(CpuEngine& engine, const Call& call, const Copier& copier, BufferHandle handle,
                   std::size_t total) {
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

/// How many blocks an exchange sends before it starts to receive. Between Intel's cores, a whole
/// ring's lead saves up to a fifth while the buffers are in the caches.
std::size_t lead(const Copier& copier) {
  return is_intel() && !copier.cold() ? CpuScratch::cells_per_channel : 2;
}

}  // namespace

CallCoroutine send(CpuEngine& engine, const Call& call, Receiving receiving) {
  const int peer = call.peer;
  engine.team.check_receiver(call);
  const CpuScratch& scratch = engine.scratch;
  PeerChannel& channel = engine.channels[peer];
  const Credit& credit = scratch.credit(engine.rank, peer);
  const std::size_t total = call.count * size_of(call.type);
  const Copier copier(call.kind, total, engine.size, false);
  BufferHandle handle = export_send(engine, call, total, receiving == Receiving::yes);

  std::size_t at = 0;
  do {
    if (!channel.has_free_cell()) {
      co_await Condition{&credit.emptied, channel.credited + 1, peer};
      channel.collect(credit);
      engine.team.throw_if_failed();
    }
    Cell& cell = scratch.cell(engine.rank, peer, ++channel.sent);
    const std::size_t bytes = handle != 0 ? total : std::min(scratch.block_capacity(), total - at);
    if (handle == 0 && bytes > cell.packet.size()) {
      const bool is_warm = channel.has_warm_block();
      const BlockIndex block = channel.take_block();
      std::byte* to = scratch.block(engine.rank, peer, block);
      if (is_warm) {
        copier.stage(to, call.input + at, bytes);
      } else {
        channel.one_way.stage(to, call.input + at, bytes);
      }
      cell.packet[0] = std::byte{block};
    } else if (handle == 0 && bytes > 0) {
      std::memcpy(cell.packet.data(), call.input + at, bytes);
    }
    cell.signature = call.signature;
    cell.handle = handle;
    cell.number.store(channel.sent, std::memory_order_release);
    engine.wake(peer);
    at += bytes;
    if (receiving != Receiving::no && at < total && at >= lead(copier) * bytes) co_await Yield{};
    if (handle == 0) continue;
    co_await Condition{&credit.emptied, channel.sent, peer};
    if (credit.blocks[channel.sent % CpuScratch::cells_per_channel] == copy_refused) {
      engine.zero_copy.disable_single_copy();
      handle = at = 0;
    }
  } while (at < total);
  // Takes the line away from its last reader now, so that the next send need not wait for that.
  if (channel.has_free_cell())
    prefetch_to_write(&scratch.cell(engine.rank, peer, channel.sent + 1));
}

CallCoroutine receive(CpuEngine& engine, const Call& call) {
  const int peer = call.peer;
  const CpuScratch& scratch = engine.scratch;
  PeerChannel& channel = engine.channels[peer];
  Credit& credit = scratch.credit(peer, engine.rank);
  const std::size_t total = call.count * size_of(call.type);
  const Copier copier(call.kind, total, engine.size, false);

  std::size_t at = 0;
  do {
    const std::uint64_t number = channel.received + 1;
    const Cell& cell = scratch.cell(peer, engine.rank, number);
    co_await Condition{&cell.number, number, peer};
    check_signature(engine, call, cell.signature);
    const BufferHandle handle = at == 0 ? cell.handle : 0;
    std::size_t bytes = handle != 0 ? total : std::min(scratch.block_capacity(), total - at);
    if (handle != 0) {
      if (!copy_imported(engine, call, copier, handle, total)) bytes = 0;
      credit.blocks[number % CpuScratch::cells_per_channel] = bytes == 0 ? copy_refused : 0;
    } else if (bytes > cell.packet.size()) {
      const auto block = std::to_integer<BlockIndex>(cell.packet[0]);
      copier.deliver(call.output + at, scratch.block(engine.rank, peer, block), bytes);
      credit.blocks[number % CpuScratch::cells_per_channel] = channel.trade(block);
    } else if (bytes > 0) {
      std::memcpy(call.output + at, cell.packet.data(), bytes);
    }
    credit.emptied.store(channel.received = number, std::memory_order_release);
    engine.wake(peer);
    at += bytes;
    if (at < total) co_await Yield{};
  } while (at < total);
}

}  // namespace allfold::cpu

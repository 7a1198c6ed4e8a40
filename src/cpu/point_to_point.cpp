// Sends and receives. A message takes at least one cell (line.hpp), and each has its signature.
#include <cstring>

#include "cpu/copy.hpp"
#include "cpu/engine.hpp"

namespace allfold::cpu {
namespace {

/// Handed back in place of a block, for a loan that could not be copied. Its sender stages instead.
constexpr Block loan_refused = 1;

/// Takes the line away from its last reader now, so that the next send need not wait for that.
void claim(Cell& cell) {
#if defined(__x86_64__)
  asm volatile("prefetchw %0" : : "m"(cell.number));
#else
  __builtin_prefetch(&cell, 1);
#endif
}

void check_signature(const Engine& engine, const Call& call, const Signature& sent) {
  if (sent == Signature::make(CallKind::send, call.type, call.op, engine.rank, call.count)) return;
  engine.team.fail_mismatch(call.number, call.peer, sent, engine.rank, call.signature);
  engine.team.throw_if_failed();
}

Loan offer_loan(const Engine& engine, const Call& call, std::size_t total, bool receives_too) {
  if (!plan::send_lends_on_host(total, engine.topology)) return 0;
  const Loan loan = engine.lending.lend_to(call.peer, call.input, total);
  if (loan != 0 || !plan::fetches_on_host(call.kind, total, receives_too, engine.topology))
    return loan;
  return engine.lending.lend_through_kernel(call.input, total);
}

/// False if the kernel refused.
bool copy_borrowed(Engine& engine, const Call& call, const Copier& copier, Loan loan,
                   std::size_t total) {
  for (std::size_t at = 0; at < total; at += plan::cpu_direct_step) {
    const std::size_t bytes = std::min(plan::cpu_direct_step, total - at);
    const Lending::Reading reading(engine.lending, call, true);
    if (!engine.lending.copy(call.peer, loan, at, bytes, call.output + at, copier)) return false;
  }
  // A sender that has failed may have reused its buffer meanwhile.
  engine.lending.check_lenders(call);
  return true;
}

/// How many blocks an exchange sends before it starts to receive. Between Intel's cores, a whole
/// ring's lead saves up to a fifth while the buffers are in the caches.
std::size_t lead(const Copier& copier) {
  return is_intel() && !copier.cold() ? Scratch::cells_per_channel : 2;
}

}  // namespace

Task send(Engine& engine, const Call& call, Receiving receiving) {
  const int peer = call.peer;
  engine.team.check_receiver(call);
  const Scratch& scratch = engine.scratch;
  Line& line = engine.lines[peer];
  const Credit& credit = scratch.credit(engine.rank, peer);
  const std::size_t total = call.count * size_of(call.type);
  const Copier copier(call.kind, total, engine.size, false);
  Loan loan = offer_loan(engine, call, total, receiving == Receiving::yes);

  std::size_t at = 0;
  do {
    if (!line.has_free_cell()) {
      co_await Condition{&credit.emptied, line.credited + 1, peer};
      line.collect(credit);
      engine.team.throw_if_failed();
    }
    Cell& cell = scratch.cell(engine.rank, peer, ++line.sent);
    const std::size_t bytes = loan != 0 ? total : std::min(scratch.block_capacity(), total - at);
    if (loan == 0 && bytes > cell.packet.size()) {
      const bool is_warm = line.has_warm_block();
      const Block block = line.take_block();
      std::byte* to = scratch.block(engine.rank, peer, block);
      if (is_warm) {
        copier.stage(to, call.input + at, bytes);
      } else {
        line.one_way.stage(to, call.input + at, bytes);
      }
      cell.packet[0] = std::byte{block};
    } else if (loan == 0 && bytes > 0) {
      std::memcpy(cell.packet.data(), call.input + at, bytes);
    }
    cell.signature = call.signature;
    cell.loan = loan;
    cell.number.store(line.sent, std::memory_order_release);
    engine.wake(peer);
    at += bytes;
    if (receiving != Receiving::no && at < total && at >= lead(copier) * bytes) co_await Pause{};
    if (loan == 0) continue;
    co_await Condition{&credit.emptied, line.sent, peer};
    if (credit.blocks[line.sent % Scratch::cells_per_channel] == loan_refused) {
      engine.lending.stop_lending_through_kernel();
      loan = at = 0;
    }
  } while (at < total);
  if (line.has_free_cell()) claim(scratch.cell(engine.rank, peer, line.sent + 1));
}

Task receive(Engine& engine, const Call& call) {
  const int peer = call.peer;
  const Scratch& scratch = engine.scratch;
  Line& line = engine.lines[peer];
  Credit& credit = scratch.credit(peer, engine.rank);
  const std::size_t total = call.count * size_of(call.type);
  const Copier copier(call.kind, total, engine.size, false);

  std::size_t at = 0;
  do {
    const std::uint64_t number = line.received + 1;
    const Cell& cell = scratch.cell(peer, engine.rank, number);
    co_await Condition{&cell.number, number, peer};
    check_signature(engine, call, cell.signature);
    const Loan loan = at == 0 ? cell.loan : 0;
    std::size_t bytes = loan != 0 ? total : std::min(scratch.block_capacity(), total - at);
    if (loan != 0) {
      if (!copy_borrowed(engine, call, copier, loan, total)) bytes = 0;
      credit.blocks[number % Scratch::cells_per_channel] = bytes == 0 ? loan_refused : 0;
    } else if (bytes > cell.packet.size()) {
      const auto block = std::to_integer<Block>(cell.packet[0]);
      copier.deliver(call.output + at, scratch.block(engine.rank, peer, block), bytes);
      credit.blocks[number % Scratch::cells_per_channel] = line.trade(block);
    } else if (bytes > 0) {
      std::memcpy(call.output + at, cell.packet.data(), bytes);
    }
    credit.emptied.store(line.received = number, std::memory_order_release);
    engine.wake(peer);
    at += bytes;
    if (at < total) co_await Pause{};
  } while (at < total);
}

}  // namespace allfold::cpu

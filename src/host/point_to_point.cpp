// Sends and receives. Each ordered pair of ranks has a ring of cells, and a credit that says how
// far the receiver has emptied it. A message takes at least one cell, and each has its signature.
#include <cstring>

#include "host/copy.hpp"
#include "host/engine.hpp"

namespace allfold::host {
namespace {

std::byte* payload(CellHeader& cell, std::size_t bytes) {
  return bytes <= cell.packet.size() ? cell.packet.data() : reinterpret_cast<std::byte*>(&cell + 1);
}

void check_signature(const Engine& engine, const Call& call, const Signature& sent) {
  if (sent == Signature::make(CallKind::send, call.type, call.op, engine.rank, call.count)) return;
  engine.session.fail_mismatch(call.number, call.root, sent, engine.rank, call.signature);
  engine.session.throw_if_failed();
}

void copy_borrowed(Engine& engine, const Call& call, Loan loan, std::size_t total) {
  for (std::size_t at = 0; at < total; at += plan::host_direct_step) {
    const std::size_t bytes = std::min(plan::host_direct_step, total - at);
    const Lending::Reading reading(engine.lending, true);
    std::memmove(call.output + at, engine.lending.borrow(call.root, loan, at, bytes), bytes);
  }
  // A sender that has failed may have reused its buffer meanwhile.
  engine.session.throw_if_failed();
}

/// These calls can finish without ever waiting, and so without noticing a death.
void look_around(const Engine& engine) {
  engine.session.look_for_deaths();
  engine.session.throw_if_failed();
}

}  // namespace

Task send(Engine& engine, const Call& call) {
  const int peer = call.root;
  look_around(engine);
  engine.session.throw_if_left(peer);
  Engine::Cursors& cursors = engine.cursors[peer];
  const Counter& credit = engine.scratch.credit(engine.rank, peer);
  const std::size_t total = call.count * size_of(call.type);
  const bool cold = plan::is_cold_on_host(total, engine.topology);
  const Loan loan = plan::send_lends_on_host(total, engine.topology)
                        ? engine.lending.lend_to(peer, call.input, total)
                        : 0;

  std::size_t at = 0;
  do {
    if (cursors.sent - cursors.credited >= Scratch::cells_per_channel) {
      co_await Condition{&credit, cursors.credited + 1, peer};
      cursors.credited = credit.load(std::memory_order_acquire);
      engine.session.throw_if_failed();
    }
    CellHeader& cell = engine.scratch.cell(engine.rank, peer, ++cursors.sent);
    const std::size_t bytes =
        loan != 0 ? total : std::min(engine.scratch.cell_capacity(), total - at);
    if (loan == 0 && bytes > 0) copy_step(payload(cell, bytes), call.input + at, bytes, cold);
    cell.signature = call.signature;
    cell.loan = loan;
    cell.number.store(cursors.sent, std::memory_order_release);
    engine.wake(peer);
    at += bytes;
  } while (at < total);
  if (loan != 0) co_await Condition{&credit, cursors.sent, peer};
}

Task receive(Engine& engine, const Call& call) {
  const int peer = call.root;
  look_around(engine);
  std::uint64_t& received = engine.cursors[peer].received;
  const std::size_t total = call.count * size_of(call.type);
  const bool cold = plan::is_cold_on_host(total, engine.topology);

  std::size_t at = 0;
  do {
    CellHeader& cell = engine.scratch.cell(peer, engine.rank, received + 1);
    co_await Condition{&cell.number, received + 1, peer};
    check_signature(engine, call, cell.signature);
    const Loan loan = at == 0 ? cell.loan : 0;
    const std::size_t bytes =
        loan != 0 ? total : std::min(engine.scratch.cell_capacity(), total - at);
    if (loan != 0) {
      copy_borrowed(engine, call, loan, total);
    } else if (bytes > 0) {
      copy_step(call.output + at, payload(cell, bytes), bytes, cold);
    }
    engine.scratch.credit(peer, engine.rank).store(++received, std::memory_order_release);
    engine.wake(peer);
    at += bytes;
  } while (at < total);
}

}  // namespace allfold::host

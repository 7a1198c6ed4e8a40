#include "multihost/pending_call.hpp"

#include <algorithm>

#include "cpu/rounds.hpp"
#include "numeric/scalar.hpp"

namespace allfold::multihost {
namespace {

/// 0 if the rank is to stage what it offers.
cpu::BufferHandle export_input(cpu::CpuEngine& engine, const Call& call, int ranks) {
  const std::size_t piece = call.count * size_of(call.type);
  if (!plan::cpu_is_worth_zero_copy(piece, engine.topology)) return 0;
  return engine.zero_copy.export_buffer(call.input, piece * (scatters(call.kind) ? ranks : 1));
}

}  // namespace

PendingCall::PendingCall(MultihostContext& context, Call made, std::uint64_t collective,
                         std::shared_ptr<Completion> completion)
    : call(std::move(made)),
      collective(collective),
      completion(std::move(completion)),
      context_(context),
      lanes_(&context.pool) {
  call.completion = this->completion.get();
  if (collective == 0 && context.shares_host(call.peer)) {
    on_host_ = call;
    on_host_.peer = context.topology.hosts.index_of(call.peer);
    return;
  }
  if (call.norm) {
    blocks_.emplace(call, std::span{context.sums.get(), MultihostContext::sums_bytes},
                    context.host->engine.instruction_set);
  }
  plan_chunks(blocks_ ? blocks_->sum() : call);
}

void PendingCall::plan_chunks(const Call& part) {
  cpu::CpuEngine& engine = context_.host->engine;
  const int ranks = context_.monitor.size();
  const std::shared_ptr<const PlannedCall> planned = context_.planned(part);
  const std::size_t pieces = scatters(part.kind) || gathers(part.kind) ? ranks : 1;
  chunked_.emplace(
      ChunkedCall{part, collective, planned, planned->plan.chunks,
                  planned->schedule.allows_zero_copy ? export_input(engine, part, ranks) : 0,
                  cpu::Copier(part.kind, part.count * size_of(part.type) * pieces, engine.size,
                              cpu::overwrites_input(part))});
}

bool PendingCall::advance(cpu::Receiving receiving) {
  const bool moved = stays_on_host() ? advance_on_host(receiving) : advance_lanes();
  if (moved) since = {};
  return moved;
}

void PendingCall::begin() {
  health::Monitor& monitor = context_.monitor;
  // The all-gather within a `split` is not one of the program's calls.
  if (call.signature.kind() == call.kind) monitor.counters().count(call);
  if (monitor.is_observed()) {
    traced_.emplace(monitor.tracer(), monitor.counters(), call);
    holds_non_finite_ = !monitor.passes_finite_check(call);
  }
  began_ = now_nanoseconds();
}

void PendingCall::count_time() {
  if (traced_) traced_->finish();
  if (began_ != 0)
    context_.monitor.counters().end_call(call, collective, began_, now_nanoseconds());
}

bool PendingCall::advance_lanes() {
  if (began_ == 0) begin();
  if (holds_non_finite_) return false;
  if (lanes_.empty() && chunked_) {
    call.scalar = numeric::scalar_of(call);
    call.scalar_address = nullptr;
    for (int number = 0; number < chunked_->planned->plan.lanes; ++number)
      lanes_.emplace_back(context_, *chunked_, number);
  }
  bool moved = false;
  for (CpuLane& lane : lanes_) moved |= lane.advance();
  if (!blocks_ || !std::ranges::all_of(lanes_, &CpuLane::finished)) return moved;
  if (blocks_->normalize()) {
    lanes_.clear();
    plan_chunks(blocks_->sum());
  }
  return true;
}

bool PendingCall::advance_on_host(cpu::Receiving receiving) {
  if (!coroutine_.started()) {
    coroutine_ = context_.host->engine.start(on_host_, receiving);
    return true;
  }
  if (!coroutine_.condition().met()) {
    constexpr int tries_before_timing = 4;
    if (began_ == 0 && ++fruitless_tries_ == tries_before_timing) began_ = now_nanoseconds();
    return false;
  }
  coroutine_.resume();
  return true;
}

bool PendingCall::finished() const {
  if (stays_on_host()) return coroutine_.finished();
  return !lanes_.empty() && std::ranges::all_of(lanes_, &CpuLane::finished);
}

bool PendingCall::has_transfers() const {
  return std::ranges::any_of(lanes_, &CpuLane::has_transfers);
}

std::map<int, bool> PendingCall::awaited() const {
  std::map<int, bool> ranks;
  if (coroutine_.started() && !is_released_by_host())
    ranks[call.peer] = call.kind == CallKind::send;
  for (const CpuLane& lane : lanes_) lane.add_awaited(ranks);
  return ranks;
}

void PendingCall::check_arrivals() const {
  for (const CpuLane& lane : lanes_) lane.check_arrivals();
}

Choice PendingCall::choice() const {
  if (!chunked_) return {};
  return {chunked_->planned->plan.algorithm,
          chunked_->exported != 0 ? Protocol::direct : Protocol::simple};
}

}  // namespace allfold::multihost

#include "multihost/scheduled_call.hpp"

#include <algorithm>
#include <bit>

#include "core/failure.hpp"
#include "health/diagnosis.hpp"
#include "util/text.hpp"

namespace allfold::multihost {
namespace {

constexpr std::size_t most_schedules_kept = 256;
constexpr std::size_t least_scratch = 4096;

void reserve(MultihostContext& context, ScratchBuffer& scratch, std::size_t bytes) {
  if (scratch.bytes >= bytes) return;
  auto& spare = context.spare_scratch;
  if (scratch.memory) spare.push_back(std::exchange(scratch, {}));
  // Nothing is freed, since freeing pinned memory waits for the whole GPU. Powers of two bound
  // that.
  const std::size_t size = std::bit_ceil(std::max(bytes, least_scratch));
  const auto found = std::ranges::find(spare, size, &ScratchBuffer::bytes);
  if (found == spare.end()) {
    scratch = {context.reducer->allocate(size), size};
    return;
  }
  scratch = std::move(*found);
  spare.erase(found);
}

}  // namespace

ScheduledCall::ScheduledCall(MultihostContext& context, Call made, std::uint64_t collective,
                             std::shared_ptr<Completion> completion)
    : call(std::move(made)),
      collective(collective),
      plan(plan::plan_across_hosts(call, context.topology)),
      completion(std::move(completion)),
      context_(context) {
  for (int index = 0; index < transport::pipeline_depth; ++index) slots_[index].chunk = index;
}

ScheduledCall::~ScheduledCall() {
  try {
    for (ScratchBuffer* scratch : {&scalar_, &slots_[0].scratch, &slots_[1].scratch}) {
      if (scratch->memory) context_.spare_scratch.push_back(std::move(*scratch));
    }
  } catch (const std::bad_alloc&) {
    // Then it is freed.
  }
}

bool ScheduledCall::finished() const {
  return std::ranges::all_of(slots_,
                             [&](const PipelineSlot& slot) { return slot.chunk >= plan.chunks; });
}

bool ScheduledCall::awaits(int rank) const {
  return std::ranges::any_of(slots_, [&](const PipelineSlot& slot) {
    return slot.requests &&
           std::ranges::any_of(*slot.requests, [&](const transport::TransportRequest& request) {
             return !request.done && request.peer == rank;
           });
  });
}

std::map<int, bool> ScheduledCall::awaited() const {
  std::map<int, bool> ranks;
  for (const PipelineSlot& slot : slots_) {
    if (!slot.requests) continue;
    for (const transport::TransportRequest& request : *slot.requests) {
      if (!request.done) ranks[request.peer] |= request.sends;
    }
  }
  return ranks;
}

void ScheduledCall::begin() {
  begun_ = true;
  // A call that moves data waits for the stream when it copies.
  bool must_wait = row_of(call.kind).flow == Flow::none;
  if (call.scalar_address != nullptr) {
    reserve(context_, scalar_, size_of(call.type));
    const void* from = std::exchange(call.scalar_address, scalar_.memory.get());
    must_wait |=
        context_.reducer->copy(scalar_.memory.get(), from, size_of(call.type), call.stream);
  }
  if (must_wait) ready_ = context_.reducer->fence(call.stream);
}

bool ScheduledCall::advance() {
  if (!begun_) begin();
  if (ready_ && !ready_()) return false;
  ready_ = nullptr;
  bool moved = false;
  for (PipelineSlot& slot : slots_) moved |= advance(slot);
  if (moved) since = {};
  return moved;
}

bool ScheduledCall::advance(PipelineSlot& slot) {
  if (slot.chunk >= plan.chunks) return false;
  if (!slot.schedule) begin_chunk(slot);
  bool moved = false;
  while (!slot.fence || slot.fence()) {
    slot.fence = nullptr;
    if (slot.step == slot.schedule->steps.size()) {
      slot.schedule = nullptr;
      slot.chunk += transport::pipeline_depth;
      return true;
    }
    if (!slot.requests) begin_step(slot);
    moved |= advance_requests(slot);
    if (!std::ranges::all_of(*slot.requests, &transport::TransportRequest::done)) break;
    end_step(slot);
    moved = true;
  }
  return moved;
}

void ScheduledCall::begin_chunk(PipelineSlot& slot) {
  const auto build = [&] {
    return std::make_shared<const plan::Schedule>(
        plan::schedule_chunk(call, context_.topology, plan, context_.monitor.rank(), slot.chunk));
  };
  if (call.uneven) {
    slot.schedule = build();
  } else {
    if (context_.schedules.size() == most_schedules_kept) context_.schedules.clear();
    const std::uint64_t traits = (call.in_place ? 4U : 0U) | (slot.chunk == 0 ? 2U : 0U) |
                                 (slot.chunk + 1 == plan.chunks ? 1U : 0U);
    auto& kept = context_.schedules[{call.signature.word, call.signature.count, traits}];
    if (!kept) kept = build();
    slot.schedule = kept;
  }
  slot.step = 0;
  reserve(context_, slot.scratch, slot.schedule->scratch_bytes);
}

std::byte* ScheduledCall::address(const PipelineSlot& slot, const plan::BufferRef& place) const {
  if (place.buffer == plan::BufferKind::scratch) return slot.scratch.memory.get() + place.offset;
  std::byte* buffer =
      place.buffer == plan::BufferKind::input ? const_cast<std::byte*>(call.input) : call.output;
  return buffer == nullptr ? nullptr : buffer + place.offset + slot.chunk * plan.step * place.width;
}

void ScheduledCall::begin_step(PipelineSlot& slot) const {
  const bool is_message = is_point_to_point(call.kind);
  const int channel = static_cast<int>(slot.chunk % transport::pipeline_depth) +
                      (is_message ? transport::pipeline_depth : 0);
  const Signature sent =
      call.kind == CallKind::recv
          ? Signature::make(CallKind::send, call.type, call.op, context_.monitor.rank(), call.count)
          : call.signature;
  const std::vector<plan::PeerTransfer>& transfers = slot.schedule->steps[slot.step].transfers;
  std::vector<transport::TransportRequest>& requests = slot.requests.emplace();
  requests.reserve(transfers.size());
  for (const plan::PeerTransfer& transfer : transfers) {
    requests.push_back({transfer.peer,
                        channel,
                        transfer.sends,
                        address(slot, transfer.place),
                        {collective, sent, transfer.piece_count, transfer.bytes()}});
  }
}

bool ScheduledCall::advance_requests(PipelineSlot& slot) const {
  bool moved = false;
  for (transport::TransportRequest& request : *slot.requests) {
    if (request.done) continue;
    moved |= context_.transport_to(request.peer).advance(request);
    if (request.unexpected) throw_mismatch(request);
  }
  return moved;
}

void ScheduledCall::end_step(PipelineSlot& slot) {
  const plan::ScheduleStep& step = slot.schedule->steps[slot.step++];
  slot.requests.reset();
  const Reducer& reducer = *context_.reducer;
  std::vector<FoldBuffer>& operands = context_.operands;
  bool is_queued = false;
  for (const plan::Fold& fold : step.folds) {
    operands.clear();
    for (const plan::BufferRef& place : fold.operands)
      operands.push_back({address(slot, place), place.partial});
    is_queued |= reducer.fold(call, context_.monitor.size(), operands,
                              {address(slot, fold.to), fold.to.partial}, fold.count);
  }
  for (const auto& [from, to, count] : step.copies)
    is_queued |=
        reducer.copy(address(slot, to), address(slot, from), count * from.width, call.stream);
  if (is_queued) slot.fence = reducer.fence(call.stream);
}

void ScheduledCall::throw_mismatch(const transport::TransportRequest& request) const {
  const int rank = context_.monitor.rank();
  const transport::MessageHeader& theirs = *request.unexpected;
  if (theirs.signature != request.header.signature)
    health::mismatch_error(call.number, rank, call.signature, request.peer, theirs.signature)
        .raise();
  if (theirs.piece_count != request.header.piece_count)
    throw piece_mismatch(call, request.peer, theirs.piece_count, rank, request.header.piece_count);
  const std::vector<int> pair{std::min(rank, request.peer), std::max(rank, request.peer)};
  throw MismatchError(concat("call ", call.number, ", ", describe(call.signature), ": ",
                             format_ranks(pair), " disagreed on an earlier call"),
                      pair, call.number);
}

}  // namespace allfold::multihost

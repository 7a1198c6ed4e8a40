#include "multihost/lane.hpp"

#include <algorithm>
#include <cstring>

#include "core/failure.hpp"
#include "health/diagnosis.hpp"
#include "numeric/partials.hpp"
#include "util/text.hpp"

namespace allfold::multihost {

using plan::BufferKind;
using plan::BufferRef;
using plan::OperationKind;
using plan::ScheduleOperation;

CpuLane::CpuLane(MultihostContext& context, ChunkedCall& shared, int number)
    : context_(context),
      shared_(shared),
      call_(shared.call),
      engine_(context.host->engine),
      hops_(context.host->hops),
      number_(number),
      chunk_(number),
      requests_(&context.pool) {
  requests_.reserve(shared.planned->transfers);
  if (shared.collective == 0 && shared.planned->schedule.network_bytes != 0)
    message_buffer_.emplace(context.memory);
}

bool CpuLane::advance() {
  if (finished()) return false;
  bool moved = false;
  for (transport::TransportRequest& request : requests_) {
    if (!request.done) moved |= advance_transfer(request);
  }
  const std::vector<ScheduleOperation>& operations = shared_.planned->schedule.operations;
  for (; next_ < operations.size(); ++next_, moved = true) {
    if (!run(operations[next_])) return moved;
  }
  next_ = 0;
  chunk_ += shared_.planned->plan.lanes;
  return true;
}

bool CpuLane::run(const ScheduleOperation& operation) {
  switch (operation.kind) {
    case OperationKind::offer:
      if (shared_.exported == 0) copy(operation);
      break;
    case OperationKind::copy: copy(operation); break;
    case OperationKind::fold: fold(operation); break;
    case OperationKind::send:
    case OperationKind::receive: start_transfer(operation); break;
    case OperationKind::hop:
      if (!hop_) begin_hop();
      if (const cpu::Condition* condition = hop(); !condition->met()) return false;
      end_hop();
      break;
    case OperationKind::wait:
      if (has_transfers()) return false;
      requests_.clear();
      break;
  }
  return true;
}

std::span<const BufferRef> CpuLane::refs_of(const ScheduleOperation& operation) const {
  return std::span{shared_.planned->schedule.refs}.subspan(operation.first_ref, operation.refs);
}

cpu::BufferHandle CpuLane::import_of(const BufferRef& place) const {
  return place.buffer == BufferKind::offered ? hops_.notice(number_, place.owner).input : 0;
}

std::size_t CpuLane::bytes_of(const BufferRef& place, plan::Length length) const {
  return length.in_chunk(chunk_) * plan::width_of(place.content, call_);
}

std::byte* CpuLane::address(const BufferRef& place, plan::Length length) const {
  const std::size_t in_caller =
      place.offset + chunk_ * length.stride * plan::width_of(place.content, call_);
  switch (place.buffer) {
    case BufferKind::input: return const_cast<std::byte*>(call_.input) + in_caller;
    case BufferKind::output: return call_.output + in_caller;
    case BufferKind::scratch: return context_.memory.scratch(number_) + place.offset;
    case BufferKind::network:
      return (message_buffer_ ? message_buffer_->data() : context_.memory.network(number_)) +
             place.offset;
    case BufferKind::staging: return hops_.next_slot(number_) + place.offset;
    case BufferKind::staged: return hops_.slot(number_, place.owner) + place.offset;
    case BufferKind::offered: break;
  }
  const cpu::BufferHandle handle = import_of(place);
  if (handle == 0) return hops_.slot(number_, place.owner) + place.staged_at;
  return const_cast<std::byte*>(
      engine_.zero_copy.import_bytes(place.owner, handle, in_caller, bytes_of(place, length)));
}

template <class Read>
void CpuLane::read_guarded(std::span<const BufferRef> sources, const Read& read) const {
  const bool imports =
      std::ranges::any_of(sources, [&](const BufferRef& place) { return import_of(place) != 0; });
  const cpu::ZeroCopy::ReadGuard reading(engine_.zero_copy, call_, imports);
  read();
  // A rank that has failed may have reused its input meanwhile. Nothing made of that may leave this
  // rank, since other hosts would finish the call with it.
  if (imports) engine_.zero_copy.check_exporters(call_);
}

void CpuLane::copy(const ScheduleOperation& operation) {
  const std::span<const BufferRef> refs = refs_of(operation);
  const std::size_t bytes = bytes_of(refs[0], operation.length);
  if (bytes == 0) return;
  read_guarded(refs.subspan(1), [&] {
    std::byte* to = address(refs[0], operation.length);
    const std::byte* from = address(refs[1], operation.length);
    if (to == from) return;
    if (refs[0].buffer == BufferKind::output) {
      shared_.copier.deliver(to, from, bytes);
    } else if (refs[0].buffer == BufferKind::staging) {
      engine_.one_way.stage(to, from, bytes);
    } else if (refs[1].buffer == BufferKind::input) {
      shared_.copier.stage(to, from, bytes);
    } else {
      std::memcpy(to, from, bytes);
    }
  });
}

void CpuLane::fold(const ScheduleOperation& operation) {
  const std::span<const BufferRef> refs = refs_of(operation);
  const std::size_t count = operation.length.in_chunk(chunk_);
  if (count == 0) return;
  read_guarded(refs.subspan(1), [&] {
    std::vector<FoldBuffer>& operands = context_.operands;
    operands.clear();
    const std::byte* cold = nullptr;
    for (const BufferRef& place : refs.subspan(1)) {
      operands.push_back({address(place, operation.length), place.is_partial()});
      if (place.buffer == BufferKind::input && shared_.copier.cold()) cold = operands.back().data;
    }
    numeric::fold_partials(engine_.instruction_set, call_.fold_rule(context_.monitor.size()),
                           operands, {address(refs[0], operation.length), refs[0].is_partial()},
                           count, cold);
  });
}

void CpuLane::start_transfer(const ScheduleOperation& operation) {
  const BufferRef& place = refs_of(operation)[0];
  const std::size_t bytes = bytes_of(place, operation.length);
  if (bytes == 0 && chunk_ > 0) return;
  std::byte* data = nullptr;
  if (bytes != 0 && import_of(place) != 0) {
    // A send would still be reading another rank's input when that rank fails. So the bytes first
    // go where their owner would have staged them.
    data = hops_.slot(number_, place.owner) + place.staged_at;
    const auto has_them = [&](const transport::TransportRequest& earlier) {
      return earlier.data == data && earlier.header.bytes == bytes;
    };
    if (std::ranges::none_of(requests_, has_them))
      read_guarded({&place, 1},
                   [&] { std::memcpy(data, address(place, operation.length), bytes); });
  } else if (bytes != 0) {
    data = address(place, operation.length);
  }
  const int channel = shared_.collective == 0 ? context_.message_channel(number_) : number_;
  const Signature sent = call_.signature.expected_by(context_.monitor.rank());
  requests_.push_back({operation.peer,
                       channel,
                       operation.kind == OperationKind::send,
                       data,
                       {shared_.collective, sent, operation.length.total, bytes}});
  ++unfinished_;
  advance_transfer(requests_.back());
}

bool CpuLane::advance_transfer(transport::TransportRequest& request) {
  const bool moved = context_.network->advance(request);
  if (request.unexpected) throw_mismatch(request.peer, *request.unexpected, request.header);
  if (!request.done) return moved;
  --unfinished_;
  if (!request.sends)
    context_.monitor.links().add(request.peer, request.header.bytes, request.transit);
  return moved;
}

bool CpuLane::compares_pieces() const {
  return has_pairwise_counts(call_.kind) && number_ == 0 && hops_ended_ == 0;
}

void CpuLane::begin_hop() {
  for (int member = 0; member < engine_.size && compares_pieces(); ++member) {
    hops_.next_counts(number_)[member] =
        call_.input_piece(engine_.team.in_communicator(member)).count;
  }
  hop_ =
      hops_.post(number_, {shared_.collective, call_.signature, shared_.exported, shared_.chunks});
}

void CpuLane::end_hop() {
  // Only the last rank to post can end another's wait, and it gets here at once.
  engine_.wake_all();
  check_arrivals();
  for (int member = 0; member < engine_.size && compares_pieces(); ++member)
    shared_.chunks = std::max<std::size_t>(shared_.chunks, hops_.notice(number_, member).chunks);
  hop_.reset();
  ++hops_ended_;
}

void CpuLane::check_arrivals() const {
  for (int member = 0; hop_ && member < engine_.size; ++member) {
    if (member == engine_.rank || hop_->awaits(member)) continue;
    const int peer = engine_.team.in_communicator(member);
    const cpu::HopNotice& notice = hops_.notice(number_, member);
    transport::MessageHeader theirs{notice.collective, notice.signature, 0, 0};
    transport::MessageHeader expected{shared_.collective, call_.signature, 0, 0};
    if (theirs == expected && compares_pieces()) {
      theirs.piece_count = hops_.counts(number_, member)[engine_.rank];
      expected.piece_count = call_.output_piece(peer).count;
    }
    if (theirs != expected) throw_mismatch(peer, theirs, expected);
  }
}

void CpuLane::add_awaited(std::map<int, bool>& ranks) const {
  for (const transport::TransportRequest& request : requests_) {
    if (!request.done) ranks[request.peer] |= request.sends;
  }
  for (int member = 0; hop_ && member < engine_.size; ++member) {
    if (hop_->awaits(member)) ranks.emplace(engine_.team.in_communicator(member), false);
  }
}

void CpuLane::throw_mismatch(int peer, const transport::MessageHeader& theirs,
                             const transport::MessageHeader& expected) const {
  const int rank = context_.monitor.rank();
  if (theirs.signature != expected.signature)
    health::mismatch_error(call_.number, rank, call_.signature, peer, theirs.signature).raise();
  if (theirs.piece_count != expected.piece_count)
    throw piece_mismatch(call_, peer, theirs.piece_count, rank, expected.piece_count);
  throw earlier_mismatch(call_.number, call_.signature, rank, peer);
}

}  // namespace allfold::multihost

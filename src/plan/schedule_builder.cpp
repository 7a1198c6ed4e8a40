#include "plan/schedule_builder.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "allfold/error.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::plan {

ScheduleBuilder::ScheduleBuilder(const Call& call, const MultihostTopology& topology,
                                 const MultihostPlan& plan, int rank)
    : call(call),
      topology(topology),
      plan(plan),
      hosts(topology.hosts),
      tree(plan.tree(topology)),
      rank(rank),
      host(hosts.of(rank)),
      index(hosts.index_of(rank)) {}

Length ScheduleBuilder::share(std::size_t count) const {
  const bool is_shorter = call.uneven && !has_pairwise_counts(call.kind);
  const auto stride = static_cast<std::uint32_t>(
      is_shorter ? round_up(divide_up(count, plan.chunks), plan.grain) : plan.step);
  return {count, stride, stride};
}

Length ScheduleBuilder::part(Length whole, Extent extent) {
  return {whole.total - std::min<std::uint64_t>(whole.total, extent.offset),
          static_cast<std::uint32_t>(extent.count), whole.stride};
}

Extent ScheduleBuilder::slice(std::size_t count, int position, int parts) const {
  const auto start = [&](int at) { return count / plan.grain * at / parts * plan.grain; };
  return {start(position), start(position + 1) - start(position)};
}

BufferRef ScheduleBuilder::after(BufferRef place, std::size_t elements) const {
  const std::size_t bytes = elements * width_of(place.content, call);
  place.offset += bytes;
  if (place.buffer == BufferKind::offered) place.staged_at += bytes;
  return place;
}

BufferRef ScheduleBuilder::input(std::size_t offset) const {
  return after({.buffer = BufferKind::input, .content = Content::inputs}, offset);
}

BufferRef ScheduleBuilder::output(std::size_t offset) const {
  return after({.buffer = BufferKind::output}, offset);
}

BufferRef ScheduleBuilder::staging(std::size_t offset) const {
  return after({.buffer = BufferKind::staging}, offset);
}

BufferRef ScheduleBuilder::staged(int owner, std::size_t offset) const {
  return after({.owner = static_cast<std::uint16_t>(owner), .buffer = BufferKind::staged}, offset);
}

BufferRef ScheduleBuilder::offered(int owner, std::size_t offset, std::size_t staged_at) const {
  if (owner == index) return input(offset);
  BufferRef place = staged(owner);
  place.content = offers_partials() ? Content::partials : Content::inputs;
  if (place.is_partial()) return after(place, staged_at);
  place.buffer = BufferKind::offered;
  place.offset = offset * size_of(call.type);
  place.staged_at = staged_at * size_of(call.type);
  return place;
}

BufferRef ScheduleBuilder::allocate(BufferKind buffer, std::size_t count, Content content) {
  std::size_t& used =
      buffer == BufferKind::network ? schedule_.network_bytes : schedule_.scratch_bytes;
  const std::size_t offset = used;
  used += round_up(count, plan.grain) * width_of(content, call);
  return {.offset = offset, .buffer = buffer, .content = content};
}

BufferRef ScheduleBuilder::transferable(BufferRef place, std::size_t count) {
  const bool is_usable = place.buffer == BufferKind::network ||
                         (!topology.stages_transfers && place.buffer != BufferKind::scratch);
  return is_usable ? place : allocate(BufferKind::network, count, place.content);
}

void ScheduleBuilder::add(OperationKind kind, Length length, std::span<const BufferRef> refs,
                          int peer) {
  if (schedule_.refs.size() >> ScheduleOperation::ref_bits != 0) {
    throw InvalidArgumentError(concat(call.kind, ": one rank has too many parts for a call on ",
                                      hosts.ranks(), " ranks; deal them out more evenly"));
  }
  ScheduleOperation& operation = schedule_.operations.emplace_back();
  operation.length = length;
  operation.first_ref = schedule_.refs.size();
  operation.kind = kind;
  operation.refs = refs.size();
  operation.peer = peer;
  schedule_.refs.insert(schedule_.refs.end(), refs.begin(), refs.end());
}

void ScheduleBuilder::copy(BufferRef from, BufferRef to, Length length) {
  const bool is_same = from.buffer == to.buffer && from.offset == to.offset;
  if (length.in_chunk(0) != 0 && !is_same) add(OperationKind::copy, length, std::array{to, from});
}

void ScheduleBuilder::offer(std::size_t offset, std::size_t staged_at, Length length) {
  if (length.in_chunk(0) == 0) return;
  const BufferRef to = after({.buffer = BufferKind::staging,
                              .content = offers_partials() ? Content::partials : Content::inputs},
                             staged_at);
  add(to.is_partial() ? OperationKind::fold : OperationKind::offer, length,
      std::array{to, input(offset)});
  has_offered_ = !to.is_partial();
}

void ScheduleBuilder::fold(std::span<const BufferRef> sources, BufferRef to, Length length) {
  if (length.in_chunk(0) == 0) return;
  std::vector refs{to};
  refs.insert(refs.end(), sources.begin(), sources.end());
  add(OperationKind::fold, length, refs);
}

void ScheduleBuilder::convert(BufferRef from, BufferRef to, Length length) {
  if (from.content == to.content || call.fold_rule(hosts.ranks()).copies())
    return copy(from, to, length);
  fold({&from, 1}, to, length);
}

void ScheduleBuilder::await_copy() {
  if (!schedule_.operations.empty()) schedule_.operations.back().is_awaited = true;
}

void ScheduleBuilder::hop() {
  if (is_alone()) return;
  add(OperationKind::hop, {}, {});
  ++hops_;
}

void ScheduleBuilder::hop_for_zero_copy() {
  constexpr std::size_t least_bytes = 128 << 10;
  if (hops_ == 1 && !call.uneven && !call.parts && call.count * size_of(call.type) >= least_bytes)
    hop();
}

void ScheduleBuilder::send(int peer, BufferRef from, Length length) {
  const BufferRef place = transferable(from, length.count);
  copy(from, place, length);
  transfers_.push_back({OperationKind::send, peer, place, length});
}

void ScheduleBuilder::receive(int peer, BufferRef to, Length length) {
  const BufferRef place = transferable(to, length.count);
  transfers_.push_back({OperationKind::receive, peer, place, length});
  deliveries_.push_back({place, to, length});
}

void ScheduleBuilder::start() {
  for (const auto& [kind, peer, place, length] : std::exchange(transfers_, {})) {
    add(kind, length, std::array{place}, peer);
    has_transfers_under_way_ = true;
  }
}

void ScheduleBuilder::wait() {
  start();
  if (std::exchange(has_transfers_under_way_, false)) add(OperationKind::wait, {}, {});
  for (const auto& [from, to, length] : std::exchange(deliveries_, {})) copy(from, to, length);
}

// In round r, each host tells the one 2^r further on that it has heard from those behind it.
void ScheduleBuilder::begin_barrier(int sender) {
  if (index != 0) return;
  const int previous = (host + hosts.count() - 1) % hosts.count();
  const BufferRef nothing{.buffer = BufferKind::network};
  if (host != sender) send(counterpart((host + 1) % hosts.count()), nothing, {});
  if (previous != sender) receive(counterpart(previous), nothing, {});
}

void ScheduleBuilder::end_barrier() {
  wait();
  const BufferRef nothing{.buffer = BufferKind::network};
  for (int distance = 2; index == 0 && distance < hosts.count(); distance *= 2) {
    send(counterpart((host + distance) % hosts.count()), nothing, {});
    receive(counterpart((host + hosts.count() - distance) % hosts.count()), nothing, {});
    wait();
  }
}

Schedule ScheduleBuilder::finish() {
  wait();
  // Only a rank knows where its uneven pieces lie.
  schedule_.allows_zero_copy = has_offered_ && hops_ >= 2 && !call.uneven &&
                               !topology.stages_inputs &&
                               !(call.in_place && copies_over_input_in_place(call.kind));
  return std::move(schedule_);
}

}  // namespace allfold::plan

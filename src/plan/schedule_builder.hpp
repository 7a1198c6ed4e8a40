// Writes a schedule. Every rank lists its steps in one common order, so that schedules cannot
// deadlock even where each send waits for its receive.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "core/reducer.hpp"
#include "plan/multihost_plan.hpp"
#include "util/math.hpp"

namespace allfold::plan {

class ScheduleBuilder {
 public:
  ScheduleBuilder(const Call& call, const MultihostTopology& topology, const MultihostPlan& plan,
                  int rank, std::size_t chunk)
      : call(call),
        hosts(topology.hosts),
        rank(rank),
        chunk(chunk),
        staged(topology.staged),
        step_(plan.step),
        width_(size_of(call.type)) {}

  /// How much of a piece of `count` elements falls in this chunk.
  [[nodiscard]] std::size_t share(std::size_t count) const {
    return std::min(step_, count - std::min(count, chunk * step_));
  }

  [[nodiscard]] BufferRef input(std::size_t offset = 0) const {
    return {BufferKind::input, offset * width_, width_};
  }
  [[nodiscard]] BufferRef output(std::size_t offset = 0) const {
    return {BufferKind::output, offset * width_, width_};
  }
  BufferRef scratch(std::size_t count, bool partial = false) {
    const std::size_t width = partial ? size_of(partial_type(call.type, call.op)) : width_;
    const std::size_t offset = schedule.scratch_bytes;
    schedule.scratch_bytes += round_up(count * width, 64);
    return {BufferKind::scratch, offset, width, partial};
  }

  /// A copy of the caller's elements in scratch memory.
  BufferRef stage(BufferRef from, std::size_t count) {
    const BufferRef place = scratch(count);
    copy(from, place, count);
    return place;
  }
  /// Where transfers and folds can read the caller's elements.
  BufferRef readable(BufferRef from, std::size_t count) {
    return staged ? stage(from, count) : from;
  }
  /// Where they can write what `copy` then takes to the caller.
  BufferRef writable(BufferRef to, std::size_t count) { return staged ? scratch(count) : to; }

  /// Later transfers wait for the earlier ones.
  void next_step() { open_ = false; }
  void transfer(const PeerTransfer& transfer) {
    if (!open_) schedule.steps.emplace_back();
    open_ = true;
    schedule.steps.back().transfers.push_back(transfer);
  }
  void send(int peer, BufferRef from, std::size_t count) { transfer({peer, true, from, count}); }
  void receive(int peer, BufferRef to, std::size_t count) { transfer({peer, false, to, count}); }

  void fold(std::vector<BufferRef> operands, BufferRef to, std::size_t count) {
    next_step();
    if (count == 0) return;
    if (schedule.steps.empty() || !schedule.steps.back().copies.empty())
      schedule.steps.emplace_back();
    schedule.steps.back().folds.push_back({std::move(operands), to, count});
  }
  void copy(BufferRef from, BufferRef to, std::size_t count) {
    next_step();
    if (count == 0 || (from.buffer == to.buffer && from.offset == to.offset)) return;
    if (schedule.steps.empty()) schedule.steps.emplace_back();
    schedule.steps.back().copies.push_back({from, to, count});
  }

  const Call& call;
  const Hosts& hosts;
  const int rank;
  const std::size_t chunk;
  const bool staged;
  Schedule schedule;

 private:
  std::size_t step_;
  std::size_t width_;
  bool open_ = false;
};

/// A node of the reduction tree of docs/numerics.md, as a run of ranks.
struct Subtree {
  [[nodiscard]] bool holds(int rank) const { return rank >= first && rank < first + ranks; }
  [[nodiscard]] Subtree left() const {
    return {first, static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks - 1)))};
  }
  [[nodiscard]] Subtree right() const { return {first + left().ranks, ranks - left().ranks}; }

  int first = 0;
  int ranks = 1;
};

/// From the largest subtree around the builder's rank that lies on one host, up to the root.
inline std::vector<Subtree> path_to_root(const ScheduleBuilder& builder) {
  std::vector<Subtree> path{{0, builder.hosts.ranks()}};
  while (!builder.hosts.together(path.back().first, path.back().ranks)) {
    const Subtree node = path.back();
    path.push_back(node.left().holds(builder.rank) ? node.left() : node.right());
  }
  return {path.rbegin(), path.rend()};
}

/// Only a rank knows its own scalar, so it multiplies its inputs before they travel.
inline bool is_partial(const ScheduleBuilder& builder, Subtree node) {
  return node.ranks > 1 || builder.call.op == Op::premul_sum;
}

/// The rank's inputs as they travel.
inline BufferRef make_leaf(ScheduleBuilder& builder, BufferRef input, std::size_t count) {
  if (!is_partial(builder, {builder.rank, 1})) return input;
  const BufferRef leaf = builder.scratch(count, true);
  builder.fold({input}, leaf, count);
  return leaf;
}

// doubling.cpp
void schedule_doubling(ScheduleBuilder& builder);
void schedule_barrier(ScheduleBuilder& builder);

// halving.cpp
void schedule_halving(ScheduleBuilder& builder);
void schedule_reduce_scatter(ScheduleBuilder& builder);

// data_movement.cpp
void schedule_all_gather(ScheduleBuilder& builder);
void schedule_gather(ScheduleBuilder& builder);
void schedule_scatter(ScheduleBuilder& builder);
void schedule_broadcast(ScheduleBuilder& builder);
void schedule_direct(ScheduleBuilder& builder);
void schedule_message(ScheduleBuilder& builder);

}  // namespace allfold::plan

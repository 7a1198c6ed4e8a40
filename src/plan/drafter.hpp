// Writes a schedule. Every rank lists its steps in one common order, so that schedules cannot
// deadlock even where each send waits for its receive.
#pragma once

#include <algorithm>
#include <utility>

#include "core/partial.hpp"
#include "plan/multihost_plan.hpp"
#include "util/math.hpp"

namespace allfold::plan {

class Drafter {
 public:
  Drafter(const Call& call, const MultihostTopology& topology, const MultihostPlan& plan, int rank,
          std::size_t chunk)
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

  [[nodiscard]] Place input(std::size_t offset = 0) const {
    return {Space::input, offset * width_, width_};
  }
  [[nodiscard]] Place output(std::size_t offset = 0) const {
    return {Space::output, offset * width_, width_};
  }
  Place scratch(std::size_t count, bool partial = false) {
    const std::size_t width = partial ? size_of(partial_type(call.type, call.op)) : width_;
    const std::size_t offset = schedule.scratch_bytes;
    schedule.scratch_bytes += round_up(count * width, 64);
    return {Space::scratch, offset, width, partial};
  }

  /// A copy of the caller's elements in scratch memory.
  Place stage(Place from, std::size_t count) {
    const Place place = scratch(count);
    copy(from, place, count);
    return place;
  }
  /// Where transfers and folds can read the caller's elements.
  Place readable(Place from, std::size_t count) { return staged ? stage(from, count) : from; }
  /// Where they can write what `copy` then takes to the caller.
  Place writable(Place to, std::size_t count) { return staged ? scratch(count) : to; }

  /// Later transfers wait for the earlier ones.
  void next_step() { open_ = false; }
  void transfer(const Transfer& transfer) {
    if (!open_) schedule.steps.emplace_back();
    open_ = true;
    schedule.steps.back().transfers.push_back(transfer);
  }
  void send(int peer, Place from, std::size_t count) { transfer({peer, true, from, count}); }
  void receive(int peer, Place to, std::size_t count) { transfer({peer, false, to, count}); }

  void fold(std::vector<Place> operands, Place to, std::size_t count) {
    next_step();
    if (count == 0) return;
    if (schedule.steps.empty() || !schedule.steps.back().copies.empty())
      schedule.steps.emplace_back();
    schedule.steps.back().folds.push_back({std::move(operands), to, count});
  }
  void copy(Place from, Place to, std::size_t count) {
    next_step();
    if (count == 0 || (from.space == to.space && from.offset == to.offset)) return;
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

// doubling.cpp
void draft_doubling(Drafter& drafter);
void draft_barrier(Drafter& drafter);

// halving.cpp
void draft_halving(Drafter& drafter);
void draft_reduce_scatter(Drafter& drafter);

// moving.cpp
void draft_all_gather(Drafter& drafter);
void draft_gather(Drafter& drafter);
void draft_scatter(Drafter& drafter);
void draft_broadcast(Drafter& drafter);
void draft_all_to_all(Drafter& drafter);
void draft_message(Drafter& drafter);

}  // namespace allfold::plan

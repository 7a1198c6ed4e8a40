#include "gpu/launch/crew.hpp"

#include <algorithm>
#include <bitset>
#include <exception>
#include <set>

#include "core/failure.hpp"
#include "gpu/launch/enqueue.hpp"
#include "gpu/memory/rest.hpp"
#include "gpu/runtime/patience.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

/// How long a thread leaves the launch to the one that leads, and that one waits for stragglers.
constexpr std::chrono::microseconds deference{20};
/// Threads that are in a loop come back within this long of a launch, and can share the next one.
constexpr std::chrono::microseconds turnaround{6};

}  // namespace

Crew::Crew(const Gpu& gpu, const std::vector<int>& ranks, int size, std::byte* upload)
    : ranks_(ranks), size_(size), sequence_(gpu, upload) {
  for (const int rank : ranks) collectives_[rank];
}

bool Crew::meets(const Call& call) const {
  return is_point_to_point(call.kind) ? std::ranges::binary_search(ranks_, call.peer)
                                      : ranks_.size() > 1;
}

Crew::Line& Crew::line_of(const Order& order) {
  const int rank = order.rank->index();
  switch (order.call->kind) {
    case CallKind::send: return transfers_[{rank, order.call->peer}].sends;
    case CallKind::recv: return transfers_[{order.call->peer, rank}].receives;
    default: return collectives_.at(rank);
  }
}

void Crew::arrive(std::span<Seat> seats) {
  int own = ranks_.back();
  int partner = ranks_.back();
  for (const Seat& seat : seats) {
    const Call& call = *seat.order.call;
    own = std::min(own, seat.order.rank->index());
    partner = std::min(partner, is_point_to_point(call.kind) ? call.peer : ranks_.front());
  }
  for (Seat& seat : seats) {
    seat.leads = own <= partner;
    seat.next = &seat == &seats.back() ? nullptr : &seat + 1;
  }
  while (!arrivals_.compare_exchange_weak(seats.back().next, &seats.front())) {
  }
}

void Crew::match_arrivals() {
  for (Seat* seat = arrivals_.exchange(nullptr); seat != nullptr; seat = seat->next) {
    line_of(seat->order).push_back(seat);
    ++in_line_;
  }
  const auto take = [&](Line& line) {
    matched_.push_back(line.front());
    line.pop_front();
    --in_line_;
  };
  while (
      std::ranges::none_of(collectives_, [](const auto& entry) { return entry.second.empty(); })) {
    for (auto& [rank, line] : collectives_) take(line);
  }
  for (auto& [ends, lines] : transfers_) {
    while (!lines.sends.empty() && !lines.receives.empty()) {
      take(lines.sends);
      take(lines.receives);
    }
  }
}

bool Crew::all_are_matched() const {
  std::bitset<protocol::max_ranks> present;
  for (const Seat* seat : matched_) present.set(seat->order.rank->index());
  return present.count() == ranks_.size();
}

void Crew::serve(bool overdue) {
  if (arrivals_ == nullptr && !any_matched_) return;
  std::vector<Seat*> seats;
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    match_arrivals();
    // The partners of seats in line may be just behind, and one launch costs less than several.
    if (overdue ||
        (in_line_ == 0 && (all_are_matched() || Clock::now() > launched_at_ + turnaround)))
      seats.swap(matched_);
    any_matched_ = !matched_.empty();
    if (!seats.empty()) {
      launch(seats);
      launched_at_ = Clock::now();
    }
  }
  for (Seat* seat : seats) seat->done.store(true, std::memory_order_release);
}

void Crew::launch(std::span<Seat* const> seats) {
  try {
    std::vector<Order> collectives;
    std::vector<Order> pairs;
    collectives.reserve(seats.size());
    for (const Seat* seat : seats) {
      Order order = seat->order;
      // That handle would mean this thread's stream. The legacy stream is ordered with them all.
      if (order.stream == cudaStreamPerThread) order.stream = nullptr;
      (is_point_to_point(order.call->kind) ? pairs : collectives).push_back(order);
    }
    const auto launching = hold_launching();
    Batch batch(
        collectives, pairs,
        sequence_.is_closed() ? own_sequences(collectives, pairs) : std::vector{&sequence_});
    batch.launch_all();
    for (Seat* seat : seats) seat->is_launched = true;
  } catch (...) {
    for (const Seat* seat : seats) {
      const health::Team& team = seat->order.rank->team;
      if (!team.failed())
        team.monitor().fail(as_seen_by_peers(std::current_exception(), team.monitor().rank()));
    }
  }
}

bool Crew::awaits(const Seat& seat, int rank) {
  // Whoever holds the lock may be in a launch that blocks. The next inspection will tell.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return false;
  const Line& own = line_of(seat.order);
  if (std::ranges::find(own, &seat) == own.end()) return false;
  if (is_point_to_point(seat.order.call->kind)) return rank == seat.order.call->peer;
  const auto line = collectives_.find(rank);
  return line != collectives_.end() && line->second.empty();
}

void Crew::wait(const Seat& seat, bool is_only_call) {
  const health::Team& team = seat.order.rank->team;
  const Call& call = *seat.order.call;
  bool shown = false;
  const Clock::time_point own_turn = Clock::now() + deference;
  const auto is_over = [&] {
    const bool overdue = Clock::now() > own_turn;
    if (seat.leads || overdue) serve(overdue);
    return seat.done.load(std::memory_order_acquire) || team.failed();
  };
  poll_until(is_over, [&](Clock::time_point since) {
    check_interrupt();
    health::Wait wait{call.number, call.signature, since,
                      [&](int rank) { return awaits(seat, rank); }};
    if (is_only_call) wait.standstill = [&] { return health::Standstill{to_nanoseconds(since)}; };
    team.inspect(wait);
    shown = true;
  });
  if (shown) team.monitor().end_wait();
  if (!seat.done.load(std::memory_order_acquire) || !seat.is_launched) team.throw_if_failed();
}

void Crew::withdraw(std::span<const Seat> seats) {
  const auto is_done = [](const Seat* seat) { return seat->done.load(std::memory_order_acquire); };
  std::set<const Seat*> open;
  for (const Seat& seat : seats) {
    if (!is_done(&seat)) open.insert(&seat);
  }
  if (open.empty()) return;
  {
    const std::lock_guard lock(mutex_);
    match_arrivals();
    any_matched_ = !matched_.empty();
    const auto leave = [&](Line& line) {
      in_line_ -= std::erase_if(line, [&](const Seat* seat) { return open.erase(seat) != 0; });
    };
    for (auto& [rank, line] : collectives_) leave(line);
    for (auto& [ends, lines] : transfers_) {
      leave(lines.sends);
      leave(lines.receives);
    }
  }
  // The others have their partners, so they run.
  const auto have_run = [&] {
    serve(true);
    return std::ranges::all_of(open, is_done);
  };
  poll_until(have_run, [](Clock::time_point) {});
}

}  // namespace allfold::gpu

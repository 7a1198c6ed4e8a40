#include "cuda/crew.hpp"

#include <algorithm>
#include <exception>

#include "base/failure.hpp"
#include "base/process.hpp"
#include "cuda/enqueue.hpp"
#include "cuda/patience.hpp"

namespace allfold::cuda {
namespace {

/// Ranks arrive together and hold the lock briefly; to sleep on it would cost more than the call.
std::unique_lock<std::mutex> lock_eagerly(std::mutex& mutex) {
  std::unique_lock lock(mutex, std::defer_lock);
  poll_until([&] { return lock.try_lock(); }, [](Clock::time_point) {});
  return lock;
}

Seat* pop(std::deque<Seat*>& line) {
  Seat* first = line.front();
  line.pop_front();
  return first;
}

}  // namespace

Crew::Crew(const std::vector<int>& ranks, std::byte* upload) : sequence_(upload) {
  for (const int rank : ranks) collectives_[rank];
}

bool Crew::meets(const Call& call) const {
  return is_point_to_point(call.kind) ? collectives_.contains(call.root) : collectives_.size() > 1;
}

Crew::Line& Crew::line_of(const Order& order) {
  const int rank = order.rank->index();
  switch (order.call->kind) {
    case CallKind::send: return transfers_[{rank, order.call->root}].sends;
    case CallKind::recv: return transfers_[{order.call->root, rank}].receives;
    default: return collectives_.at(rank);
  }
}

void Crew::arrive(std::span<Seat> seats) {
  std::vector<Seat*> taken;
  {
    const auto lock = lock_eagerly(mutex_);
    for (Seat& seat : seats) line_of(seat.order).push_back(&seat);
    take_collectives(taken);
    take_pairs(taken);
    if (!taken.empty()) launch(taken);
  }
  for (Seat* seat : taken) seat->done.store(true, std::memory_order_release);
}

void Crew::take_collectives(std::vector<Seat*>& taken) {
  while (
      std::ranges::none_of(collectives_, [](const auto& entry) { return entry.second.empty(); })) {
    for (auto& [rank, line] : collectives_) taken.push_back(pop(line));
  }
}

void Crew::take_pairs(std::vector<Seat*>& taken) {
  for (auto& [ends, lines] : transfers_) {
    while (!lines.sends.empty() && !lines.receives.empty()) {
      taken.push_back(pop(lines.sends));
      taken.push_back(pop(lines.receives));
    }
  }
}

void Crew::launch(std::span<Seat* const> taken) {
  control::Session& session = taken[0]->order.rank->session;
  try {
    std::vector<Order> collectives;
    std::vector<Order> pairs;
    for (const Seat* seat : taken) {
      Order order = seat->order;
      // That handle would mean this thread's stream. The legacy stream is ordered with them all.
      if (order.stream == cudaStreamPerThread) order.stream = nullptr;
      (is_point_to_point(order.call->kind) ? pairs : collectives).push_back(order);
    }
    enqueue(collectives, pairs, {&sequence_});
  } catch (...) {
    session.fail(as_seen_by_peers(std::current_exception(), session.rank()));
  }
}

bool Crew::awaits(const Seat& seat, int rank) {
  // Whoever holds the lock may be in a launch that blocks. The next inspection will tell.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return false;
  const Line& own = line_of(seat.order);
  if (std::ranges::find(own, &seat) == own.end()) return false;
  if (is_point_to_point(seat.order.call->kind)) return rank == seat.order.call->root;
  const auto line = collectives_.find(rank);
  return line != collectives_.end() && line->second.empty();
}

void Crew::wait(const Seat& seat, bool is_only_call) {
  control::Session& session = seat.order.rank->session;
  const Call& call = *seat.order.call;
  bool shown = false;
  poll_until([&] { return seat.done.load(std::memory_order_acquire) || session.failed(); },
             [&](Clock::time_point since) {
               check_interrupt();
               session.inspect({call.number, call.signature, since,
                                [&](int rank) { return awaits(seat, rank); }, is_only_call});
               shown = true;
             });
  if (shown) session.end_wait();
  session.throw_if_failed();
}

void Crew::withdraw(Seat& seat) {
  if (seat.done.load(std::memory_order_acquire)) return;
  {
    const auto lock = lock_eagerly(mutex_);
    if (std::erase(line_of(seat.order), &seat) != 0) return;
  }
  poll_until([&] { return seat.done.load(std::memory_order_acquire); }, [](Clock::time_point) {});
}

}  // namespace allfold::cuda

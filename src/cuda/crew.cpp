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

/// How long a thread leaves matched seats to the one that should launch them.
constexpr std::chrono::microseconds deference{20};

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
  const auto lock = lock_eagerly(mutex_);
  for (Seat& seat : seats) line_of(seat.order).push_back(&seat);
  unmatched_ += seats.size();
  match();
  if (matched_.empty()) return;
  any_matched_ = true;
  // The driver is a fifth faster when the same thread always calls it. While seats are unmatched,
  // their partners may be just behind, and one launch for all costs less than several.
  const auto rank_of = [](const Seat* seat) { return seat->order.rank->index(); };
  if (unmatched_ == 0) launcher_ = std::ranges::min(matched_, {}, rank_of)->thread;
}

void Crew::match() {
  const auto take = [&](Line& line) {
    matched_.push_back(line.front());
    line.pop_front();
    --unmatched_;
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

void Crew::launch_matched() {
  std::vector<Seat*> seats;
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock && !matched_.empty()) {
    any_matched_ = false;
    launcher_ = std::thread::id{};
    seats = matched_;
    matched_.clear();
    launch(seats);
  }
  for (Seat* seat : seats) seat->done.store(true, std::memory_order_release);
}

void Crew::launch(std::span<Seat* const> seats) {
  control::Session& session = seats[0]->order.rank->session;
  try {
    std::vector<Order> collectives;
    std::vector<Order> pairs;
    for (const Seat* seat : seats) {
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
  const Clock::time_point own_turn = Clock::now() + deference;
  const auto is_over = [&] {
    if (any_matched_ && (launcher_ == seat.thread || Clock::now() > own_turn)) launch_matched();
    return seat.done.load(std::memory_order_acquire) || session.failed();
  };
  poll_until(is_over, [&](Clock::time_point since) {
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
    if (std::erase(line_of(seat.order), &seat) != 0) {
      --unmatched_;
      return;
    }
  }
  // It has its partners, so it runs.
  const auto is_done = [&] {
    launch_matched();
    return seat.done.load(std::memory_order_acquire);
  };
  poll_until(is_done, [](Clock::time_point) {});
}

}  // namespace allfold::cuda

#include "gpu/launch/launch_group.hpp"

#include <algorithm>
#include <exception>
#include <set>

#include "core/failure.hpp"
#include "gpu/launch/enqueue.hpp"
#include "gpu/memory/deferred_free.hpp"
#include "util/back_off.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

/// How long a thread leaves the launch to the one that leads, and that one waits for stragglers.
constexpr std::chrono::microseconds wait_for_leader{20};
/// Threads that are in a loop come back within this long of a launch, and can share the next one.
constexpr std::chrono::microseconds turnaround{6};

}  // namespace

LaunchGroup::LaunchGroup(const GpuDevice& gpu, const std::vector<int>& ranks, bool are_all,
                         std::shared_ptr<std::byte> upload)
    : ranks_(ranks),
      has_every_rank_(are_all),
      upload_(std::move(upload)),
      sequence_(gpu, upload_.get()) {
  for (const int rank : ranks) collectives_[rank];
}

bool LaunchGroup::has_partners(const Call& call) const {
  return is_point_to_point(call.kind) ? std::ranges::binary_search(ranks_, call.peer)
                                      : ranks_.size() > 1;
}

LaunchGroup::WaitList& LaunchGroup::list_of(const LaunchRequest& request) {
  const int rank = request.rank->index();
  switch (request.call->kind) {
    case CallKind::send: return transfers_[{rank, request.call->peer}].sends;
    case CallKind::recv: return transfers_[{request.call->peer, rank}].receives;
    default: return collectives_.at(rank);
  }
}

void LaunchGroup::arrive(std::span<WaitingRequest> waiters) {
  int own = ranks_.back();
  int partner = ranks_.back();
  for (const WaitingRequest& waiter : waiters) {
    const Call& call = *waiter.request.call;
    own = std::min(own, waiter.request.rank->index());
    partner = std::min(partner, is_point_to_point(call.kind) ? call.peer : ranks_.front());
  }
  for (WaitingRequest& waiter : waiters) {
    waiter.leads = own <= partner;
    waiter.next = &waiter == &waiters.back() ? nullptr : &waiter + 1;
  }
  while (!arrivals_.compare_exchange_weak(waiters.back().next, &waiters.front())) {
  }
}

void LaunchGroup::match_arrivals() {
  for (WaitingRequest* waiter = arrivals_.exchange(nullptr); waiter != nullptr;
       waiter = waiter->next) {
    list_of(waiter->request).push_back(waiter);
    ++listed_;
  }
  const auto take = [&](WaitList& list) {
    matched_.push_back(list.front());
    list.pop_front();
    --listed_;
  };
  while (
      std::ranges::none_of(collectives_, [](const auto& entry) { return entry.second.empty(); })) {
    for (auto& [rank, list] : collectives_) take(list);
  }
  for (auto& [ends, lists] : transfers_) {
    while (!lists.sends.empty() && !lists.receives.empty()) {
      take(lists.sends);
      take(lists.receives);
    }
  }
}

bool LaunchGroup::all_are_matched() const {
  return std::ranges::all_of(ranks_, [&](int rank) {
    return std::ranges::any_of(matched_, [&](const WaitingRequest* waiter) {
      return waiter->request.rank->index() == rank;
    });
  });
}

void LaunchGroup::launch_matched(bool overdue) {
  if (arrivals_ == nullptr && !any_matched_) return;
  std::vector<WaitingRequest*> waiters;
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    match_arrivals();
    // Missing partners may be just behind, and one launch costs less than several.
    if (overdue ||
        (listed_ == 0 && (all_are_matched() || Clock::now() > launched_at_ + turnaround)))
      waiters.swap(matched_);
    any_matched_ = !matched_.empty();
    if (!waiters.empty()) {
      launch(waiters);
      launched_at_ = Clock::now();
    }
  }
  for (WaitingRequest* waiter : waiters) waiter->done.store(true, std::memory_order_release);
}

void LaunchGroup::launch(std::span<WaitingRequest* const> waiters) {
  try {
    std::vector<LaunchRequest> collectives;
    std::vector<LaunchRequest> pairs;
    collectives.reserve(waiters.size());
    for (const WaitingRequest* waiter : waiters) {
      LaunchRequest request = waiter->request;
      // That handle would mean this thread's stream. The legacy stream is ordered with them all.
      if (request.stream == cudaStreamPerThread) request.stream = nullptr;
      (is_point_to_point(request.call->kind) ? pairs : collectives).push_back(request);
    }
    const auto launching = hold_launching();
    auto sequences =
        sequence_.is_closed() ? own_sequences(collectives, pairs) : std::vector{&sequence_};
    Enqueuer(collectives, pairs, std::move(sequences)).launch_all();
    for (WaitingRequest* waiter : waiters) waiter->is_launched = true;
  } catch (...) {
    for (const WaitingRequest* waiter : waiters) {
      const health::Team& team = waiter->request.rank->team;
      if (!team.failed())
        team.monitor().fail(as_seen_by_peers(std::current_exception(), team.monitor().rank()));
    }
  }
}

bool LaunchGroup::awaits(const WaitingRequest& waiter, int rank) {
  // Whoever holds the lock may be in a launch that blocks. The next inspection will tell.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return false;
  const WaitList& own = list_of(waiter.request);
  if (std::ranges::find(own, &waiter) == own.end()) return false;
  if (is_point_to_point(waiter.request.call->kind)) return rank == waiter.request.call->peer;
  const auto list = collectives_.find(rank);
  return list != collectives_.end() && list->second.empty();
}

void LaunchGroup::wait(const WaitingRequest& waiter, bool is_only_call) {
  const health::Team& team = waiter.request.rank->team;
  const Call& call = *waiter.request.call;
  bool shown = false;
  // Where ranks also meet on the GPU, only the waits there can be compared.
  const bool is_timed = has_every_rank_ && is_only_call;
  health::Counters& counters = team.monitor().counters();
  if (is_timed) counters.begin(call, ~waiter.request.serial.number());
  const Clock::time_point start = Clock::now();
  const Clock::time_point own_turn = start + wait_for_leader;
  const auto is_over = [&] {
    const bool overdue = Clock::now() > own_turn;
    if (waiter.leads || overdue) launch_matched(overdue);
    return waiter.done.load(std::memory_order_acquire) || team.failed();
  };
  poll_until(spin_then_sleep, is_over, [&](Clock::time_point since) {
    check_interrupt();
    health::Wait wait{call.number, call.signature, since,
                      [&](int rank) { return awaits(waiter, rank); }};
    if (is_only_call) wait.standstill = [&] { return health::Standstill{to_nanoseconds(since)}; };
    team.monitor().inspect(wait);
    shown = true;
  });
  if (shown) team.monitor().end_wait();
  if (!waiter.done.load(std::memory_order_acquire) || !waiter.is_launched) team.throw_if_failed();
  if (is_timed) counters.end_wait(call, to_nanoseconds(start), now_nanoseconds());
}

void LaunchGroup::withdraw(std::span<const WaitingRequest> waiters) {
  const auto is_done = [](const WaitingRequest* waiter) {
    return waiter->done.load(std::memory_order_acquire);
  };
  std::set<const WaitingRequest*> open;
  for (const WaitingRequest& waiter : waiters) {
    if (!is_done(&waiter)) open.insert(&waiter);
  }
  if (open.empty()) return;
  {
    const std::lock_guard lock(mutex_);
    match_arrivals();
    any_matched_ = !matched_.empty();
    const auto leave = [&](WaitList& list) {
      listed_ -= std::erase_if(
          list, [&](const WaitingRequest* waiter) { return open.erase(waiter) != 0; });
    };
    for (auto& [rank, list] : collectives_) leave(list);
    for (auto& [ends, lists] : transfers_) {
      leave(lists.sends);
      leave(lists.receives);
    }
  }
  // The others have their partners, so they run.
  const auto have_run = [&] {
    launch_matched(true);
    return std::ranges::all_of(open, is_done);
  };
  poll_until(spin_then_sleep, have_run);
}

}  // namespace allfold::gpu

#include "multihost/engine.hpp"

#include <algorithm>
#include <functional>
#include <thread>

#include "core/failure.hpp"
#include "cpu/waiter.hpp"

namespace allfold::multihost {
namespace {

std::exception_ptr failure_of(const health::Monitor& monitor) {
  try {
    monitor.throw_if_failed();
    throw UsageError("this communicator has been destroyed");
  } catch (...) {
    return std::current_exception();
  }
}

bool has_reached(const health::Monitor& monitor, int rank, std::uint64_t collective) {
  const std::vector<health::PostedCall> calls = monitor.board().slot(rank).history.calls();
  return !calls.empty() && calls.back().collective >= collective;
}

}  // namespace

template <class Test>
bool MultihostEngine::any_running(const Test& test) const {
  return std::ranges::any_of(
      queues_, [&](const auto& entry) { return std::invoke(test, entry.second.front()); });
}

bool MultihostEngine::has_message(int peer) {
  if (context_.shares_host(peer))
    return context_.host->engine.has_message(context_.topology.hosts.index_of(peer));
  const std::lock_guard lock(mutex_);
  if (!context_.network) return false;
  context_.network->progress();
  return context_.network->has_message(peer, context_.message_channel(0));
}

bool MultihostEngine::may_yet_deliver(int peer) {
  std::unique_lock lock(mutex_);
  if (context_.network && losses_.may_yet_deliver(peer, Clock::now())) return true;
  lock.unlock();
  return has_message(peer);
}

void MultihostEngine::submit(const Call& call, const std::shared_ptr<Completion>& completion) {
  monitor().throw_if_failed();
  const std::lock_guard lock(mutex_);
  if (!context_.network) std::rethrow_exception(failure_of(monitor()));
  const std::uint64_t collective = is_point_to_point(call.kind) ? 0 : ++collectives_;
  losses_.check_new(call, collective);
  // A call that cannot be planned must leave no empty queue behind.
  std::pmr::list<PendingCall> made(&context_.pool);
  const PendingCall& pending = made.emplace_back(context_, call, collective, completion);
  std::pmr::list<PendingCall>& queue = queues_[call.queue_key()];
  queue.splice(queue.end(), made);
  if (call.kind == CallKind::recv) ++pending_receives_;
  ++pending_calls_;
  if (collective != 0) last_choice_.store(pending.choice(), std::memory_order_relaxed);
}

bool MultihostEngine::advance() {
  const std::lock_guard lock(mutex_);
  if (!busy()) return false;
  try {
    if (counts_are_final_) std::rethrow_exception(failure_of(monitor()));
    bool moved = advance_calls();
    // A poll is a system call. Without a transfer of its own, the rank only answers its peers.
    constexpr int most_tries_without_network = 16;
    if (any_running(&PendingCall::has_transfers) ||
        (busy() && ++tries_without_network_ > most_tries_without_network)) {
      tries_without_network_ = 0;
      if (context_.network->progress()) {
        advance_calls();
        moved = true;
      }
    }
    // A peer may finish a call and then fail the communicator; the call has still succeeded.
    if (busy() && !moved) monitor().throw_if_failed();
    if (const std::int64_t now = coarse_nanoseconds(); busy() && now >= next_inspection_) {
      next_inspection_ = now + std::chrono::nanoseconds{inspection_period}.count();
      monitor().throw_if_failed();
      inspect(Clock::now());
    }
    if (!busy() && std::exchange(wait_is_posted_, false)) monitor().end_wait();
    return moved;
  } catch (...) {
    monitor().fail(as_seen_by_peers(std::current_exception(), monitor().rank()));
    end_all(failure_of(monitor()));
    return true;
  }
}

bool MultihostEngine::advance_calls() {
  bool moved = false;
  for (auto entry = queues_.begin(); entry != queues_.end();) {
    std::pmr::list<PendingCall>& queue = entry->second;
    while (!queue.empty()) {
      moved |= queue.front().advance(pending_receives_ != 0 ? cpu::Receiving::yes
                                                            : cpu::Receiving::perhaps);
      if (!queue.front().finished()) break;
      queue.front().count_time();
      const std::shared_ptr<Completion> completion = queue.front().completion;
      const Call& call = queue.front().call;
      losses_.done().count(call.kind, call.peer);
      if (call.kind == CallKind::recv) --pending_receives_;
      queue.pop_front();
      --pending_calls_;
      completion->finish_part(nullptr);
    }
    entry = queue.empty() ? queues_.erase(entry) : std::next(entry);
  }
  return moved;
}

bool MultihostEngine::spin() {
  if (context_.topology.oversubscribed) return false;
  const std::lock_guard lock(mutex_);
  const auto shares_core = [&](const cpu::Condition& condition) {
    return cpu::awaits_rank_on_own_core(context_.host->engine, condition);
  };
  if (any_running([&](const PendingCall& call) { return call.any_condition(shares_core); }))
    return false;
  const int polls = any_running(&PendingCall::has_transfers) ? 0 : 32;
  for (int poll = 0; poll < polls && !any_running(&PendingCall::is_released_by_host); ++poll)
    cpu::relax();
  return true;
}

void MultihostEngine::pause(Clock::duration waited) {
  if (waited < cpu::time_spinning && spin()) return;
  if (waited < cpu::time_awake) return std::this_thread::yield();
  // The ranks of its host wake this one, but the network does not. So it sleeps for only a small
  // part of the time that it has waited.
  using std::chrono::microseconds;
  const auto so_far = std::chrono::duration_cast<microseconds>(waited);
  const auto longest_sleep = std::clamp(so_far / 64, microseconds{2000}, microseconds{10'000});
  context_.host->engine.sleep(std::min(so_far / 16, longest_sleep), [&] {
    const std::lock_guard lock(mutex_);
    return any_running(&PendingCall::is_released_by_host);
  });
}

void MultihostEngine::inspect(Clock::time_point now) {
  losses_.check_listeners();
  PendingCall* oldest = nullptr;
  for (auto& [key, queue] : queues_) {
    PendingCall& pending = queue.front();
    if (pending.since == Clock::time_point{}) pending.since = now;
    if (oldest == nullptr || pending.since < oldest->since) oldest = &pending;
  }
  if (oldest == nullptr || oldest->since == now) {
    if (std::exchange(wait_is_posted_, false)) monitor().end_wait();
    return;
  }
  std::map<int, bool> awaited;
  for (const auto& [key, queue] : queues_) {
    queue.front().check_arrivals();
    awaited.merge(queue.front().awaited());
  }
  // A rank hears from few others, so at the timeout it also blames those that gossip shows late.
  const auto is_late = [&, by_oldest = oldest->awaited()](int rank) {
    return by_oldest.contains(rank) || (oldest->collective != 0 && !monitor().is_lost(rank) &&
                                        !has_reached(monitor(), rank, oldest->collective));
  };
  wait_is_posted_ = true;
  const Call& call = oldest->call;
  // `losses_` knows which call needs a lost rank.
  monitor().inspect({call.number, call.signature, oldest->since,
                     [&](int rank) { return awaited.contains(rank); }, nullptr, is_late,
                     [](int /*rank*/) { return false; }});
  for (const auto& [key, queue] : queues_) {
    const PendingCall& pending = queue.front();
    // A receiver may take a zero-copy message and leave at once, so its loss is read first.
    if (pending.stays_on_host() &&
        (!monitor().is_lost(pending.call.peer) || pending.is_released_by_host()))
      continue;
    losses_.check_blocked({pending.call, pending.collective, pending.since, pending.awaited()},
                          now);
  }
}

void MultihostEngine::check_listener() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !context_.network) return;
  try {
    losses_.check_listeners();
  } catch (...) {
    monitor().fail(as_seen_by_peers(std::current_exception(), monitor().rank()));
  }
}

health::FinishedCounts MultihostEngine::stop_counting() {
  const std::lock_guard lock(mutex_);
  counts_are_final_ = true;
  return losses_.finished();
}

void MultihostEngine::give_up(const Error& error) {
  monitor().fail(error);
  const std::lock_guard lock(mutex_);
  if (busy()) end_all(failure_of(monitor()));
}

void MultihostEngine::close() {
  const std::lock_guard lock(mutex_);
  // Gossip about this rank's leaving must not overtake its data.
  const auto is_worth_waiting = [&, deadline = deadline_after(transport::time_to_flush)](int peer) {
    return !monitor().failed() && !monitor().is_lost(peer) && Clock::now() < deadline;
  };
  if (context_.network && !busy()) context_.network->flush(is_worth_waiting);
  end_all(failure_of(monitor()));
}

void MultihostEngine::end_all(const std::exception_ptr& failure) {
  context_.network.reset();
  // The caller is about to get its buffers back, which the host's other ranks may be reading.
  if (busy()) context_.host->engine.zero_copy.revoke_exports();
  monitor().end_wait();
  const auto queues = std::move(queues_);
  queues_.clear();
  pending_calls_ = 0;
  given_up_ = true;
  for (const auto& [key, queue] : queues) {
    for (const PendingCall& pending : queue) pending.completion->finish_part(failure);
  }
}

}  // namespace allfold::multihost

#include "multihost/engine.hpp"

#include <algorithm>
#include <cerrno>

#include "bootstrap/connection.hpp"
#include "core/failure.hpp"
#include "health/diagnosis.hpp"
#include "util/posix.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::multihost {
namespace {

/// A connection breaks when its rank dies, leaves or fails, and gossip about that gets this long to
/// come.
constexpr std::chrono::milliseconds time_to_explain{700};
/// For a slow link. A peer that is stopped holds a leaving rank up for this long.
constexpr Seconds time_to_flush{10};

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

bool MultihostEngine::has_message(int peer) {
  const std::lock_guard lock(mutex_);
  if (!context_.network) return false;
  context_.network->progress();
  return context_.transport_to(peer).has_message(peer, transport::pipeline_depth);
}

bool MultihostEngine::may_yet_deliver(int peer) {
  const std::lock_guard lock(mutex_);
  return context_.network &&
         (context_.transport_to(peer).has_message(peer, transport::pipeline_depth) ||
          losses_.may_yet_deliver(peer, Clock::now()));
}

void MultihostEngine::submit(const Call& call, std::shared_ptr<Completion> completion) {
  monitor().throw_if_failed();
  const std::lock_guard lock(mutex_);
  if (!context_.network) std::rethrow_exception(failure_of(monitor()));
  const std::uint64_t collective = is_point_to_point(call.kind) ? 0 : ++collectives_;
  losses_.check_new(call, collective);
  const ScheduledCall& scheduled =
      queues_[call.queue_key()].emplace_back(context_, call, collective, std::move(completion));
  ++pending_calls_;
  if (collective != 0)
    last_choice_.store({scheduled.plan.algorithm, Protocol::simple}, std::memory_order_relaxed);
}

bool MultihostEngine::advance() {
  const std::lock_guard lock(mutex_);
  if (!busy()) return false;
  try {
    if (counts_are_final_) std::rethrow_exception(failure_of(monitor()));
    bool moved = advance_calls();
    if (busy() && context_.network->progress()) {
      advance_calls();
      moved = true;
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
    std::list<ScheduledCall>& queue = entry->second;
    while (!queue.empty()) {
      moved |= queue.front().advance();
      if (!queue.front().finished()) break;
      const std::shared_ptr<Completion> completion = queue.front().completion;
      losses_.count_finished(queue.front().call);
      queue.pop_front();
      --pending_calls_;
      completion->finish_part(nullptr);
    }
    entry = queue.empty() ? queues_.erase(entry) : std::next(entry);
  }
  return moved;
}

void MultihostEngine::inspect(Clock::time_point now) {
  check_listener();
  ScheduledCall* oldest = nullptr;
  for (auto& [key, queue] : queues_) {
    ScheduledCall& scheduled = queue.front();
    if (scheduled.since == Clock::time_point{}) scheduled.since = now;
    if (oldest == nullptr || scheduled.since < oldest->since) oldest = &scheduled;
  }
  if (oldest == nullptr || oldest->since == now) {
    if (std::exchange(wait_is_posted_, false)) monitor().end_wait();
    return;
  }
  const auto awaits = [&](int rank) {
    return std::ranges::any_of(
        queues_, [&](const auto& entry) { return entry.second.front().awaits(rank); });
  };
  // A rank hears from few others, so at the timeout it also blames those that gossip shows late.
  const auto is_late = [&](int rank) {
    return oldest->awaits(rank) || (oldest->collective != 0 && !monitor().is_lost(rank) &&
                                    !has_reached(monitor(), rank, oldest->collective));
  };
  wait_is_posted_ = true;
  const Call& call = oldest->call;
  // `losses_` knows which call needs a lost rank.
  monitor().inspect({call.number, call.signature, oldest->since, awaits, nullptr, is_late,
                     [](int /*rank*/) { return false; }});
  for (const auto& [key, queue] : queues_) {
    losses_.check_blocked(queue.front(), now);
    inspect_connections(queue.front(), now);
  }
}

void MultihostEngine::inspect_connections(const ScheduledCall& scheduled, Clock::time_point now) {
  const transport::NetworkTransport& network = *context_.network;
  const health::PostedCall call{scheduled.call.number, 0, scheduled.call.signature};
  for (const auto& [rank, is_sending] : scheduled.awaited()) {
    if (&context_.transport_to(rank) != &network || monitor().is_lost(rank)) continue;
    const auto reason = network.connection_error(rank);
    if (!reason) {
      if (!network.has_heard(rank)) shortage_.check(concat("connect to rank ", rank));
      continue;
    }
    // The broken connection is the outgoing one. The other may be bringing a dead rank's last data.
    const Clock::time_point since = broken_since_.try_emplace(rank, now).first->second;
    if (is_sending ? now - since < time_to_explain
                   : now - std::max(since, network.last_received()) < context_.heartbeat)
      continue;
    throw PeerLostError(concat(health::heading(call), network.name(), " cannot reach rank ", rank,
                               " from rank ", monitor().rank(), ": ", *reason),
                        {rank}, call.number);
  }
}

void MultihostEngine::check_listener() const {
  if (!context_.network->has_stopped_listening()) return;
  errno = EMFILE;
  throw_system_error("take a connection from another host");
}

void MultihostEngine::progress_while_idle() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !context_.network) return;
  try {
    keep_standard_descriptors_taken();
    constexpr int most_polls = 16;
    for (int poll = 0; poll < most_polls && context_.network->progress(); ++poll) {
    }
    check_listener();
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
  const auto is_worth_waiting = [&, deadline = deadline_after(time_to_flush)](int peer) {
    return !monitor().failed() && !monitor().is_lost(peer) && Clock::now() < deadline;
  };
  if (context_.network && !busy()) context_.network->flush(is_worth_waiting);
  end_all(failure_of(monitor()));
}

void MultihostEngine::end_all(const std::exception_ptr& failure) {
  context_.network.reset();
  context_.shared_memory.reset();
  monitor().end_wait();
  const auto queues = std::exchange(queues_, {});
  pending_calls_ = 0;
  given_up_ = true;
  for (const auto& [key, queue] : queues) {
    for (const ScheduledCall& scheduled : queue) scheduled.completion->finish_part(failure);
  }
}

}  // namespace allfold::multihost

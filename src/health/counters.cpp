#include "health/counters.hpp"

#include <algorithm>
#include <utility>

#include "core/completion.hpp"
#include "health/statistics.hpp"
#include "util/clock.hpp"

namespace allfold::health {
namespace {

constexpr std::uint64_t entries_between_tallies = WaitLog::capacity / 8;
/// How much of a peer's own waiting can excuse its later messages.
constexpr std::int64_t most_excused = 1'000'000'000;

}  // namespace

std::int64_t held_up_from(const Call& call, std::int64_t begin, std::int64_t end) {
  if (call.completion == nullptr || !is_point_to_point(call.kind)) return begin;
  const std::int64_t awaited = call.completion->awaited_since();
  return awaited == 0 ? end : std::min(std::max(awaited, begin), end);
}

std::int64_t WaitClock::add(std::int64_t begin, std::int64_t end) {
  std::int64_t until = until_.load(std::memory_order_relaxed);
  while (until < end && !until_.compare_exchange_weak(until, end, std::memory_order_relaxed)) {
  }
  const std::int64_t added = std::max<std::int64_t>(end - std::max(begin, until), 0);
  total_.fetch_add(added, std::memory_order_relaxed);
  return added;
}

void Counters::share_clock(std::shared_ptr<WaitClock> clock) {
  clock_ = std::move(clock);
  first_seen_ = seen_ = clock_->read();
  last_end_ = now_nanoseconds();
}

BurstPlace Counters::burst_place(const Call& call) const {
  if (is_point_to_point(call.kind)) return {};
  const BurstPlace own = call.completion != nullptr ? call.completion->burst_place() : BurstPlace{};
  return own.burst != 0 ? own : BurstPlace{adapters_burst_.load(), adapters_ready_.load()};
}

void Counters::note_waits_elsewhere(const Call& call) {
  const std::int64_t reading = clock_->read();
  own_.waited_anywhere.store(reading - first_seen_, std::memory_order_relaxed);
  if (is_point_to_point(call.kind)) return;
  if (const std::int64_t held_up = reading - std::exchange(seen_, reading);
      held_up >= shortest_logged)
    add_held_up(key_, held_up);
}

void Counters::end_wait(const Call& call, std::int64_t begin, std::int64_t end) {
  begin = held_up_from(call, begin, end);
  const bool is_short = end - begin < shortest_logged;
  short_waits_.store(is_short ? short_waits_.load(std::memory_order_relaxed) + 1 : 0,
                     std::memory_order_relaxed);
  if (is_short) return;
  begin += burst_waits_.hidden(burst_place(call), begin, end);
  if (end - begin < shortest_logged) return;
  const std::int64_t added = clock_->add(begin, end);
  own_.waited_anywhere.store(clock_->read() - first_seen_, std::memory_order_relaxed);
  if (is_point_to_point(call.kind))
    return add_message_wait(static_cast<int>(call.signature.detail()), added);
  seen_ += added;
  add_wait(key_, end - begin);
}

void Counters::end_call(const Call& call, std::uint64_t collective, std::int64_t begin,
                        std::int64_t end) {
  if (collective == 0) return end_wait(call, begin, end);
  begin += burst_waits_.hidden(burst_place(call), begin, end);
  const std::int64_t last_end = std::exchange(last_end_, end);
  if (end - last_end < shortest_period) {
    seen_ = clock_->read();
    return;
  }
  const std::int64_t held_up = clock_->read() - seen_;
  clock_->add(begin, end);
  seen_ = clock_->read();
  own_.waited_anywhere.store(seen_ - first_seen_, std::memory_order_relaxed);
  add_arrival(collective, end - begin, std::max<std::int64_t>(begin - last_end - held_up, 0));
}

void Counters::add_wait(std::uint32_t key, std::int64_t waited) {
  const std::lock_guard lock(mutex_);
  add_alone(own_.waited, waited);
  log(WaitEntry::Kind::wait, key, waited);
}

void Counters::add_held_up(std::uint32_t key, std::int64_t held_up) {
  const std::lock_guard lock(mutex_);
  log(WaitEntry::Kind::held_up, key, held_up);
}

void Counters::add_message_wait(int peer, std::int64_t waited) {
  const std::lock_guard lock(mutex_);
  add_alone(own_.waited, waited);
  if (peer == rank_ || peer < 0 || peer >= board_.size()) return;
  const std::int64_t delay =
      sender_blame_.add(board_, peer, settle(peer, waited), now_nanoseconds());
  if (delay < shortest_logged) return;
  if (!board_.is_replica()) return log(WaitEntry::Kind::message, peer, delay);
  if (unreported_.messages.size() < most_unreported) unreported_.messages.push_back({peer, delay});
}

std::int64_t Counters::settle(int peer, std::int64_t waited) {
  const RankCounts& theirs = board_.slot(peer).counts;
  const std::int64_t waited_anywhere = theirs.waited_anywhere.load();
  const std::uint64_t calls = theirs.calls.load();
  MessageBalance& known = balances_[peer];
  const std::int64_t reading = own_.waited_anywhere.load();
  known.newest.for_peer += waited;
  known.newest.anywhere += std::max(reading - std::exchange(known.own_reading, reading), waited);
  const bool are_counts_late = board_.is_replica() || board_.logs()[peer].complete_until != 0;
  if (are_counts_late) {
    if (waited_anywhere == known.waited_anywhere && calls == known.calls && board_.is_replica())
      return 0;
    std::swap(known.earlier, known.newest);
  }
  known.calls = calls;
  const auto own = std::exchange(known.newest, {});
  known.balance +=
      own.anywhere - (waited_anywhere - std::exchange(known.waited_anywhere, waited_anywhere));
  const std::int64_t delay = std::min(std::max<std::int64_t>(known.balance, 0), own.for_peer);
  known.balance = std::clamp<std::int64_t>(known.balance, -most_excused, 0);
  return delay;
}

void Counters::add_arrival(std::uint64_t collective, std::int64_t waited, std::int64_t work) {
  const std::lock_guard lock(mutex_);
  add_alone(own_.waited, waited);
  if (unreported_.collectives.size() < most_unreported)
    unreported_.collectives.push_back(Arrivals::of(collective, rank_, waited, work));
}

void Counters::set_replayed(std::uint64_t calls, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  own_.replayed_calls = std::max(own_.replayed_calls.load(), calls);
  own_.replayed_bytes = std::max(own_.replayed_bytes.load(), bytes);
}

void Counters::set_complete_until(std::int64_t time) {
  if (!board_.is_replica()) board_.logs()[rank_].complete_until.store(time);
}

ArrivalReport Counters::take_report() {
  const std::lock_guard lock(mutex_);
  return std::exchange(unreported_, {});
}

void Counters::log(WaitEntry::Kind kind, std::uint32_t key, std::int64_t nanoseconds) {
  if (board_.is_replica()) return;
  WaitLog& own = board_.logs()[rank_];
  own.add({kind, key, nanoseconds, now_nanoseconds()});
  if (own.untallied() < entries_between_tallies || own.added < next_tally_) return;
  next_tally_ = own.added + entries_between_tallies;
  try {
    tally_delays(board_);
  } catch (const std::bad_alloc&) {
    // The call has succeeded all the same.
  }
}

}  // namespace allfold::health

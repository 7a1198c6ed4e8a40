#include "cpu/waiter.hpp"

#include <sched.h>

#include <algorithm>
#include <optional>
#include <set>

#include "util/process.hpp"

namespace allfold::cpu {
namespace {

using std::chrono::microseconds;
using ActiveCalls = std::span<ActiveCall* const>;
/// Since when no call has moved, if no new one can come either.
using BlockedSince = std::optional<Clock::time_point>;

constexpr microseconds time_spinning_when_oversubscribed{3};
/// A wait that is noted costs a look at the clock when it ends.
constexpr microseconds shortest_noted_spin{10};
/// A poll takes up to 50 ns.
constexpr int polls_between_clocks = 64;
constexpr int polls_between_clocks_when_oversubscribed = 16;

/// Whether the call cannot finish without `rank`, which is lost. Once a rank has failed, no rank
/// posts another round of a collective.
bool needs(const ActiveCall& active, int rank) {
  const Condition& condition = active.coroutine.condition();
  if (condition.more_follow || condition.awaits(rank)) return true;
  return !is_point_to_point(active.call->kind) && active.engine->team.has_failed(rank) &&
         !condition.met();
}

/// A peer may finish a call and then fail; the call has still succeeded.
void throw_if_peer_lost(ActiveCalls calls) {
  for (const ActiveCall* active : calls) {
    const health::Team& team = active->engine->team;
    if (team.failed() && !active->coroutine.condition().met()) team.throw_if_failed();
    const bool is_hit = is_point_to_point(active->call->kind) ? team.has_failed(active->call->peer)
                                                              : team.monitor().any_failed();
    if (!is_hit) continue;
    std::vector<int> needed = team.lost_ranks();
    std::erase_if(needed, [&](int rank) { return !needs(*active, rank); });
    if (!needed.empty()) team.fail_for(needed, *active->call);
  }
}

/// All of one rank's calls as one wait. A timeout is blamed on what holds up the oldest.
void inspect_rank(CpuEngine& engine, ActiveCalls calls, Clock::time_point now,
                  BlockedSince blocked_since) {
  std::vector<const ActiveCall*> own;
  std::ranges::copy_if(calls, std::back_inserter(own),
                       [&](const ActiveCall* active) { return active->engine == &engine; });
  const ActiveCall& oldest = *std::ranges::min(own, {}, &ActiveCall::since);
  if (now - oldest.since < inspection_period / 2) return engine.team.monitor().end_wait();
  if (own.size() > 1 && now - oldest.since >= engine.team.monitor().report_delay()) {
    own = {&oldest};
    blocked_since.reset();
  }
  const auto awaits = [&](int rank) {
    return std::ranges::any_of(
        own, [&](const ActiveCall* active) { return active->coroutine.condition().awaits(rank); });
  };
  const auto standstill = [&]() -> std::optional<health::Standstill> {
    const auto can_move = [](const ActiveCall* active) {
      return active->coroutine.condition().met();
    };
    if (!blocked_since || std::ranges::any_of(own, can_move)) return std::nullopt;
    return health::Standstill{to_nanoseconds(*blocked_since), own.size() == 1};
  };
  const auto any_needs = [&](int rank) {
    return std::ranges::any_of(own, [&](const ActiveCall* active) { return needs(*active, rank); });
  };
  engine.team.inspect({oldest.call->number, oldest.call->signature, oldest.since, awaits,
                       standstill, nullptr, any_needs});
}

void inspect(ActiveCalls calls, Clock::time_point now, BlockedSince blocked_since) {
  check_interrupt();
  std::set<CpuEngine*> engines;
  for (const ActiveCall* active : calls) engines.insert(active->engine);
  for (CpuEngine* engine : engines) inspect_rank(*engine, calls, now, blocked_since);
}

/// The shortest inspection period of the calls' communicators.
std::chrono::milliseconds period_of(ActiveCalls calls) {
  auto period = std::chrono::milliseconds::max();
  for (const ActiveCall* active : calls)
    period = std::min(period, active->engine->team.monitor().board().inspection_period());
  return period;
}

/// For a long wait among many ranks. It looks at one that was missing before it looks at all.
class LastMissing {
 public:
  [[nodiscard]] bool still_blocks(ActiveCalls calls) {
    if (calls.size() != 1) return false;
    const Condition& condition = calls[0]->coroutine.condition();
    while (index_ < condition.ranks && condition.reached_by(index_)) ++index_;
    return index_ < condition.ranks;
  }

 private:
  int index_ = 0;
};

void note_blocked(ActiveCalls calls, Clock::time_point now) {
  for (ActiveCall* active : calls) {
    if (active->since == Clock::time_point{}) active->since = now;
  }
}

}  // namespace

bool awaits_rank_on_own_core(const CpuEngine& engine, const Condition& condition) {
  const CpuScratch& scratch = engine.scratch;
  const int core = sched_getcpu();
  auto& posted = scratch.wait_status(engine.rank).core;
  if (posted.load(std::memory_order_relaxed) != core) posted.store(core, std::memory_order_relaxed);
  for (int rank = condition.first_rank; rank < condition.first_rank + condition.ranks; ++rank) {
    if (scratch.wait_status(rank).core.load(std::memory_order_relaxed) == core &&
        condition.awaits(rank))
      return true;
  }
  return false;
}

bool Waiter::has_work(ActiveCalls calls) const {
  for (const ActiveCall* active : calls) {
    if (active->coroutine.condition().met()) return true;
  }
  return has_new_calls();
}

void Waiter::wait(ActiveCalls calls) {
  if (!spin(calls)) idle(calls);
}

bool Waiter::spin(ActiveCalls calls) const {
  const bool oversubscribed = calls[0]->engine->topology.oversubscribed;
  const auto should_yield = [&] {
    return std::ranges::any_of(calls, [](const ActiveCall* active) {
      return awaits_rank_on_own_core(*active->engine, active->coroutine.condition());
    });
  };
  if (oversubscribed && should_yield()) return false;
  const int polls =
      oversubscribed ? polls_between_clocks_when_oversubscribed : polls_between_clocks;
  const auto limit = oversubscribed ? time_spinning_when_oversubscribed : time_spinning;
  for (Clock::time_point start{};;) {
    for (int poll = 0; poll < polls; ++poll) {
      if (has_work(calls)) return true;
      relax();
    }
    // In a collective, the other ranks on this core are by now waiting too. Otherwise they may have
    // messages of their own to get on with.
    if (oversubscribed && is_point_to_point(calls[0]->call->kind)) return false;
    const Clock::time_point now = Clock::now();
    if (start == Clock::time_point{}) start = now;
    if (now - start >= shortest_noted_spin) note_blocked(calls, start);
    if (now - start >= limit || should_yield()) return false;
  }
}

void Waiter::idle(ActiveCalls calls) {
  if (calls[0]->engine->counters.should_time_yield()) note_blocked(calls, Clock::now());
  sched_yield();
  if (has_work(calls)) return;
  const Clock::time_point start = Clock::now();
  note_blocked(calls, start);
  const CpuEngine& first = *calls[0]->engine;
  // A thread can sleep on only one rank's futex; if it drives others too, it must keep polling.
  const bool one_rank = std::ranges::all_of(
      calls, [&](const ActiveCall* active) { return active->engine == &first; });
  const auto period = period_of(calls);
  Clock::time_point next_inspection = start + period;
  bool inspected = false;
  LastMissing missing;
  const auto may_go_on = [&] {
    return missing.still_blocks(calls) ? has_new_calls() : has_work(calls);
  };
  for (Clock::time_point now = start; !may_go_on(); now = Clock::now()) {
    throw_if_peer_lost(calls);
    const auto waited = std::chrono::duration_cast<microseconds>(now - start);
    if (now >= next_inspection) {
      inspected = true;
      inspect(calls, now, has_new_calls_ == nullptr ? BlockedSince{start} : std::nullopt);
      next_inspection = Clock::now() + period;
    } else if (waited < time_awake) {
      if (!spin(calls)) sched_yield();
    } else {
      const auto until_inspection = std::chrono::ceil<microseconds>(next_inspection - now);
      first.sleep(std::min(until_inspection, one_rank ? waited : waited / 16),
                  std::cref(may_go_on));
    }
  }
  if (!inspected) return;
  for (const ActiveCall* active : calls) active->engine->team.monitor().end_wait();
}

void Waiter::inspect_if_due(ActiveCalls calls) {
  const std::int64_t coarse_now = coarse_nanoseconds();
  if (coarse_now < next_inspection_) return;
  if (std::exchange(next_inspection_,
                    coarse_now + std::chrono::nanoseconds{inspection_period}.count()) == 0)
    return;
  const Clock::time_point now = Clock::now();
  note_blocked(calls, now);
  inspect(calls, now, std::nullopt);
  for (const ActiveCall* active : calls) active->engine->team.monitor().end_wait();
  throw_if_peer_lost(calls);
}

}  // namespace allfold::cpu

#include "cpu/waiter.hpp"

#include <sched.h>

#include <algorithm>
#include <optional>
#include <set>

#include "util/process.hpp"

namespace allfold::cpu {
namespace {

using std::chrono::microseconds;
using Jobs = std::span<Job* const>;
/// Since when no job has moved, if no new one can come either.
using StillSince = std::optional<Clock::time_point>;

/// Waking a sleeping core takes some 60 µs, so a rank stays awake through many times that.
constexpr microseconds time_awake{1000};
constexpr microseconds time_spinning{20};
constexpr microseconds time_spinning_when_crowded{3};
/// A poll takes up to 50 ns.
constexpr int polls_between_clocks = 64;
constexpr int polls_between_clocks_when_crowded = 16;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Spinning would only keep such a rank from running. This also tells the others this rank's core.
bool awaits_rank_on_own_core(const Job& job) {
  const Scratch& scratch = job.engine->scratch;
  const int core = sched_getcpu();
  auto& posted = scratch.whereabouts(job.engine->rank).core;
  if (posted.load(std::memory_order_relaxed) != core) posted.store(core, std::memory_order_relaxed);
  const Condition& condition = job.task.condition();
  for (int rank = condition.first_rank; rank < condition.first_rank + condition.ranks; ++rank) {
    if (scratch.whereabouts(rank).core.load(std::memory_order_relaxed) == core &&
        condition.awaits(rank))
      return true;
  }
  return false;
}

/// Whether the job cannot finish without `rank`, which is lost. Once a rank has failed, no rank
/// posts another round of a collective.
bool needs(const Job& job, int rank) {
  const Condition& condition = job.task.condition();
  if (condition.more_follow || condition.awaits(rank)) return true;
  return !is_point_to_point(job.call->kind) && job.engine->team.has_failed(rank) &&
         !condition.met();
}

/// A peer may finish a call and then fail; the call has still succeeded.
void throw_if_stranded(Jobs jobs) {
  for (const Job* job : jobs) {
    const health::Team& team = job->engine->team;
    if (team.failed() && !job->task.condition().met()) team.throw_if_failed();
    const bool is_hit = is_point_to_point(job->call->kind) ? team.has_failed(job->call->peer)
                                                           : team.monitor().any_failed();
    if (!is_hit) continue;
    std::vector<int> needed = team.lost_ranks();
    std::erase_if(needed, [&](int rank) { return !needs(*job, rank); });
    if (!needed.empty()) team.fail_for(needed, *job->call);
  }
}

/// All of one rank's jobs as one wait. A timeout is blamed on what holds up the oldest.
void inspect_rank(Engine& engine, Jobs jobs, Clock::time_point now, StillSince still_since) {
  std::vector<const Job*> own;
  std::ranges::copy_if(jobs, std::back_inserter(own),
                       [&](const Job* job) { return job->engine == &engine; });
  const Job& oldest = *std::ranges::min(own, {}, &Job::since);
  if (now - oldest.since < inspection_period / 2) return engine.team.monitor().end_wait();
  if (own.size() > 1 && now - oldest.since >= engine.team.monitor().report_delay()) {
    own = {&oldest};
    still_since.reset();
  }
  const auto awaits = [&](int rank) {
    return std::ranges::any_of(own,
                               [&](const Job* job) { return job->task.condition().awaits(rank); });
  };
  const auto standstill = [&]() -> std::optional<health::Standstill> {
    const auto can_move = [](const Job* job) { return job->task.condition().met(); };
    if (!still_since || std::ranges::any_of(own, can_move)) return std::nullopt;
    return health::Standstill{to_nanoseconds(*still_since), own.size() == 1};
  };
  const auto any_needs = [&](int rank) {
    return std::ranges::any_of(own, [&](const Job* job) { return needs(*job, rank); });
  };
  engine.team.inspect({oldest.call->number, oldest.call->signature, oldest.since, awaits,
                       standstill, nullptr, any_needs});
}

void inspect(Jobs jobs, Clock::time_point now, StillSince still_since) {
  check_interrupt();
  std::set<Engine*> engines;
  for (const Job* job : jobs) engines.insert(job->engine);
  for (Engine* engine : engines) inspect_rank(*engine, jobs, now, still_since);
}

void note_blocked(Jobs jobs, Clock::time_point now) {
  for (Job* job : jobs) {
    if (job->since == Clock::time_point{}) job->since = now;
  }
}

}  // namespace

bool Waiter::has_work(Jobs jobs) const {
  for (const Job* job : jobs) {
    if (job->task.condition().met()) return true;
  }
  return news_ != nullptr && news_->load();
}

void Waiter::wait(Jobs jobs) {
  if (!spin(jobs)) idle(jobs);
}

bool Waiter::spin(Jobs jobs) const {
  const bool crowded = jobs[0]->engine->topology.crowded;
  const auto should_yield = [&] {
    return std::ranges::any_of(jobs, [](const Job* job) { return awaits_rank_on_own_core(*job); });
  };
  if (crowded && should_yield()) return false;
  const int polls = crowded ? polls_between_clocks_when_crowded : polls_between_clocks;
  for (Clock::time_point end{};;) {
    for (int poll = 0; poll < polls; ++poll) {
      if (has_work(jobs)) return true;
      relax();
    }
    const Clock::time_point now = Clock::now();
    if (end == Clock::time_point{})
      end = now + (crowded ? time_spinning_when_crowded : time_spinning);
    if (now >= end || should_yield()) return false;
  }
}

void Waiter::idle(Jobs jobs) {
  sched_yield();
  if (has_work(jobs)) return;
  const Clock::time_point start = Clock::now();
  note_blocked(jobs, start);
  const Engine& first = *jobs[0]->engine;
  // A thread can sleep on only one rank's futex; if it drives others too, it must keep looking.
  const bool one_rank =
      std::ranges::all_of(jobs, [&](const Job* job) { return job->engine == &first; });
  Clock::time_point next_inspection = start + inspection_period;
  bool inspected = false;
  for (Clock::time_point now = start; !has_work(jobs); now = Clock::now()) {
    throw_if_stranded(jobs);
    const auto waited = std::chrono::duration_cast<microseconds>(now - start);
    if (now >= next_inspection) {
      inspected = true;
      inspect(jobs, now, news_ == nullptr ? StillSince{start} : std::nullopt);
      next_inspection = Clock::now() + inspection_period;
    } else if (waited < time_awake) {
      if (!spin(jobs)) sched_yield();
    } else {
      const auto until_inspection = std::chrono::ceil<microseconds>(next_inspection - now);
      first.sleep(std::min(until_inspection, one_rank ? waited : waited / 16),
                  [&] { return has_work(jobs); });
    }
  }
  if (!inspected) return;
  for (const Job* job : jobs) job->engine->team.monitor().end_wait();
}

void Waiter::keep_watch(Jobs jobs) {
  const std::int64_t coarse_now = coarse_nanoseconds();
  if (coarse_now < next_watch_) return;
  if (std::exchange(next_watch_,
                    coarse_now + std::chrono::nanoseconds{inspection_period}.count()) == 0)
    return;
  const Clock::time_point now = Clock::now();
  note_blocked(jobs, now);
  inspect(jobs, now, std::nullopt);
  for (const Job* job : jobs) job->engine->team.monitor().end_wait();
  throw_if_stranded(jobs);
}

}  // namespace allfold::cpu

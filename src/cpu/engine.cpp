#include "cpu/engine.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "bootstrap/identity.hpp"
#include "core/failure.hpp"
#include "plan/gpu_selector.hpp"

namespace allfold::cpu {

namespace {

/// Collective. An emulator, such as Valgrind's, can make the ranks of one machine differ.
plan::CpuVendor common_vendor(bootstrap::Bootstrap& bootstrap) {
  auto own = plan::CpuVendor::other;
#if defined(__x86_64__)
  if (__builtin_cpu_is("amd") != 0) own = plan::CpuVendor::amd;
#endif
  if (is_intel()) own = plan::CpuVendor::intel;
  const bool all_agree = std::ranges::count(bootstrap.all_gather(own), own) == bootstrap.size();
  return all_agree ? own : plan::CpuVendor::other;
}

}  // namespace

bool has_more_ranks_than_cores(bootstrap::Bootstrap& bootstrap) {
  struct Affinity {
    std::uint64_t machine;
    cpu_set_t cores;
  };
  // Several hosts share a machine's cores if they are containers.
  Affinity own{bootstrap.spans_hosts() ? bootstrap::keyed_hash({}, bootstrap::boot_id()) : 0, {}};
  if (sched_getaffinity(0, sizeof own.cores, &own.cores) != 0) {
    // The machine has more cores than a set holds.
    for (int core = 0; core < CPU_SETSIZE; ++core) CPU_SET(core, &own.cores);
  }
  std::map<std::uint64_t, std::pair<int, cpu_set_t>> machines;
  bootstrap.visit_all(own, [&](int /*rank*/, const Affinity& theirs) {
    auto& [ranks, cores] = machines[theirs.machine];
    ++ranks;
    CPU_OR(&cores, &cores, &theirs.cores);
  });
  return std::ranges::any_of(machines, [](const auto& machine) {
    const auto& [ranks, cores] = machine.second;
    return CPU_COUNT(&cores) < ranks;
  });
}

CpuEngine::CpuEngine(bootstrap::Bootstrap& bootstrap, const health::Team& team,
                     const Options& options, const Settings& settings)
    : team(team),
      counters(team.monitor().counters()),
      is_observed(team.monitor().is_observed()),
      rank(team.rank()),
      size(team.size()),
      communicator_rank(team.in_communicator(rank)),
      instruction_set(options.instruction_set),
      topology{size,
               has_more_ranks_than_cores(bootstrap),
               common_vendor(bootstrap),
               {plan::beyond_gpus(options.algorithm), plan::beyond_gpus(options.protocol)},
               settings.thresholds},
      scratch(bootstrap, topology),
      zero_copy(bootstrap, team, scratch, topology),
      round(settings.first_epoch),
      channels(scratch, rank, size, round),
      offers(size),
      scalars(size),
      piece_offsets(size),
      operands(size) {
  for (const CollectiveRow& row : collective_table)
    short_limits_[static_cast<std::size_t>(row.kind)] = plan::cpu_short_limit(row.kind, topology);
  scratch.wait_status(rank).core.store(sched_getcpu());
}

CallCoroutine observe(CpuEngine& engine, const Call& call, Receiving receiving) {
  health::TracedScope traced(engine.team.monitor().tracer(), engine.counters, call);
  if (!engine.team.monitor().passes_finite_check(call)) {
    static const Counter never{0};
    co_await Condition{&never, 1, engine.rank};
  }
  const CallCoroutine algorithm = engine.start_algorithm(call, receiving);
  for (; !algorithm.finished(); algorithm.resume()) {
    if (algorithm.condition().ranks == 0) {
      co_await Yield{};
    } else {
      co_await algorithm.condition();
    }
  }
  traced.finish();
}

CallCoroutine CpuEngine::start_algorithm(const Call& call, Receiving receiving) {
  if (call.kind == CallKind::send) return send(*this, call, receiving);
  if (call.kind == CallKind::recv) return receive(*this, call);
  if (call.norm) return sum_and_normalize(*this, call);
  if (call.parts) return reduce_parts(*this, call);
  const plan::CpuPlan plan = plan::plan_cpu(call.kind, call.count * size_of(call.type), topology);
  if (plan.choice.protocol == Protocol::ll) return exchange_packets(*this, call, plan.step);
  return plan.choice.algorithm == Algorithm::two_shot ? two_shot(*this, call, plan)
                                                      : one_shot(*this, call, plan);
}

void CpuEngine::wake_if_asleep(int peer) const {
  auto& asleep = scratch.wait_status(peer).asleep;
  if (asleep.load() != 0 && asleep.exchange(0) != 0)
    syscall(SYS_futex, &asleep, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void CpuEngine::sleep(std::chrono::microseconds limit,
                      const std::function<bool()>& has_work) const {
  auto& asleep = scratch.wait_status(rank).asleep;
  asleep.store(1);
  ++scratch.sleepers();
  // Wakers use no fence, which would slow every call. So one may have missed this rank while its
  // own store was still on its way. The yield gives that time to land; `limit` covers the rest.
  sched_yield();
  if (!has_work()) {
    const timespec time{0, std::chrono::nanoseconds{limit}.count()};
    syscall(SYS_futex, &asleep, FUTEX_WAIT, 1, &time, nullptr, 0);
  }
  --scratch.sleepers();
  asleep.store(0);
}

void CpuEngine::give_up(const Error& error) const {
  team.monitor().fail(error);
  team.monitor().end_wait();
  wake_all();
  zero_copy.revoke_exports();
}

void CpuEngine::give_up(const std::exception_ptr& thrown) const {
  give_up(as_seen_by_peers(thrown, communicator_rank));
}

}  // namespace allfold::cpu

#include "gpu/runtime/observer.hpp"

#include <algorithm>
#include <map>

#include "gpu/launch/launch_group.hpp"
#include "gpu/memory/deferred_free.hpp"
#include "health/finite_check.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

/// How long a busy process keeps an H200, with the switch to the next, in nanoseconds.
constexpr std::int64_t time_slice = 2'400'000;

/// A subgroup does not have all that share its GPU, but an earlier communicator may have had them.
int most_turns_so_far(const GpuDevice& gpu, int turns) {
  auto& [mutex, most] = per_process<Guarded<std::map<const GpuDevice*, int>>>();
  const std::lock_guard lock(mutex);
  return most[&gpu] = std::max(most[&gpu], turns);
}

}  // namespace

void excuse_time_slices(const health::Board& board, const GpuDevice& gpu,
                        std::span<const plan::GpuPeerInfo> everyone) {
  const auto by_gpu = plan::count_turns(everyone);
  int turns = most_turns_so_far(gpu, by_gpu.at(gpu.uuid()));
  for (const auto& [uuid, count] : by_gpu) turns = std::max(turns, count);
  if (turns < 2) return;
  const std::int64_t own = time_slice * turns;
  auto& shared = board.header().scheduling_delay;
  for (std::int64_t seen = 0; seen < own && !shared.compare_exchange_weak(seen, own);) {
  }
}

Observer::Observer(GpuRank& rank, protocol::Mailbox& mailbox, std::uint32_t first_epoch)
    : rank_(rank),
      mailbox_(mailbox),
      waits_(rank.team, rank.gpu, first_epoch, rank.launch_group->has_every_rank()) {
  protocol::Endpoint& at = rank.device_comm.at;
  at.key = waits_.key();
  at.spans_hosts = rank.team.monitor().is_replica();
  if (health::Tracer* tracer = rank.team.monitor().tracer())
    rank.stamps = stamps_.emplace(*tracer, rank.gpu, at.progress()).ring();
}

void Observer::mark_ready(std::uint64_t burst, cudaStream_t stream) {
  rank_.device_comm.at.mark = 0;
  // The steps by which a lag grows would each pass for the order of the time slices.
  if (burst == 0 || rank_.team.monitor().board().header().scheduling_delay != 0) return;
  // It stays above 0 when it is cut to 32 bits.
  protocol::ReadyMark mark = waits_.ready_mark(static_cast<std::uint32_t>(burst * 2 + 1), ++marks_);
  void* arguments[] = {&mark};
  const OnGpu on(rank_.gpu);
  const auto launching = hold_launching();
  launch_plainly(ready_mark_kernel(), 1, 1, arguments, stream);
  rank_.device_comm.at.mark = marks_;
}

void Observer::collect() {
  const std::lock_guard lock(mutex_);
  const health::Monitor& monitor = rank_.team.monitor();
  const std::vector<protocol::WaitRecord> marks = waits_.collect();
  if (stamps_) {
    stamps_->collect(marks);
    monitor.note_failure();
  }
  if (!monitor.checks_finite()) return;
  const auto load = [](std::uint64_t& word) { return std::atomic_ref{word}.load(); };
  const std::uint64_t scans = load(mailbox_.scans);
  const NonFiniteElement found{load(mailbox_.non_finite)};
  Signature& signature = mailbox_.scanned_signature;
  health::post_scan(monitor.board().slot(monitor.rank()).finite,
                    found.bits != 0 ? load(mailbox_.failed_scan) : scans,
                    load(mailbox_.scanned_call), {load(signature.word), load(signature.count)},
                    found);
}

void Observer::fetch_replays() {
  const std::lock_guard lock(fetch_mutex_);
  health::Monitor& monitor = rank_.team.monitor();
  if (is_suspended_ || monitor.board().slot(monitor.rank()).counts.has_captured == 0) return;
  const OnGpu on(rank_.gpu);
  const RelaxedCapture relaxed;
  const protocol::Endpoint& at = rank_.device_comm.at;
  protocol::ReplayCounts own{};
  protocol::ReplayCounts shared{};
  rank_.gpu.copy(&own, &at.progress().replays, sizeof own, "count the replays");
  if (rank_.launch_group->has_every_rank())
    rank_.gpu.copy(&shared, &at.scratch.progress(0).single_launch, sizeof shared,
                   "count the replays");
  monitor.counters().set_replayed(own.calls + shared.calls, own.bytes + shared.bytes);
}

void Observer::set_suspended(bool is_suspended) {
  const std::lock_guard lock(fetch_mutex_);
  is_suspended_ = is_suspended;
}

}  // namespace allfold::gpu

#include "comm.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "../torch/unhandled.hpp"
#include "storage.hpp"

namespace allfold::nccl {
namespace {

using Registry = HandleTable<CommPtr>;

/// Spares a thread that keeps to one communicator the lock that all threads share.
struct LatestLookUp {
  const Registry* registry = nullptr;
  ncclComm_t handle = nullptr;
  std::weak_ptr<Comm> comm;
};

[[noreturn]] void refuse_in_progress() {
  refuse("comm is still in progress; end its group, or wait until ncclCommGetAsyncError gives ",
         "ncclSuccess");
}

}  // namespace

Communicator& Comm::joined() {
  switch (phase()) {
    case NcclPhase::joining: refuse_in_progress();
    case NcclPhase::not_joined: throw NcclFailure(*failure());
    case NcclPhase::ended: refuse("comm has been destroyed or aborted");
    default: return core_;
  }
}

Communicator& Comm::idle() {
  if (jobs_.load() != 0) refuse_in_progress();
  return joined();
}

void Comm::reopen() {
  idle();
  if (advance(NcclPhase::shrunk, NcclPhase::open)) hold_failed_calls();
  if (phase() == NcclPhase::finalized) fail(ncclInvalidUsage, "comm has been finalized");
  if (phase() == NcclPhase::revoked)
    fail(ncclInvalidUsage, "comm has been revoked; split or shrink it to carry on");
}

void Comm::hold_failed_calls() const {
  if (!core_.error()) core_.hold_failed_calls(adapters::watch_unhandled(is_watched_));
}

void Comm::release_streams() const {
  const std::lock_guard lock(mutex_);
  core_.hold_failed_calls(nullptr);
}

std::optional<NcclFailure> Comm::failure() const {
  if (const std::lock_guard lock(mutex_); outcome_) return outcome_;
  if (phase() != NcclPhase::open) return std::nullopt;
  const std::optional<Error> error = core_.error();
  return error ? std::optional{NcclFailure{*error}} : std::nullopt;
}

void Comm::adopt(Communicator core) {
  const std::lock_guard lock(mutex_);
  core_ = std::move(core);
}

void Comm::adopt_bootstrap_comm(Communicator bootstrap_comm) {
  const std::lock_guard lock(mutex_);
  bootstrap_comm_ = std::move(bootstrap_comm);
}

void Comm::conclude(const std::optional<NcclFailure>& outcome) {
  if (phase() == NcclPhase::joining) {
    bootstrap_comm_.destroy();
    // It may have joined in a group in which another failed.
    if (outcome) core_.destroy();
  }
  const std::lock_guard lock(mutex_);
  if (phase() == NcclPhase::not_joined) return;
  outcome_ = outcome;
  if (!outcome && phase() == NcclPhase::joining && core_) hold_failed_calls();
  advance(NcclPhase::joining, outcome ? NcclPhase::not_joined : NcclPhase::open);
}

void Comm::interrupt() {
  const std::lock_guard lock(mutex_);
  core_.abort();
  bootstrap_comm_.abort();
}

void Comm::end(bool by_force) {
  if (phase_.exchange(NcclPhase::ended) == NcclPhase::joining || by_force) {
    // Again and again: a job may be between two steps, where there is nothing to interrupt.
    for (interrupt(); !call_mutex.try_lock(); interrupt())
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
  } else {
    call_mutex.lock();
  }
  const std::lock_guard lock(call_mutex, std::adopt_lock);
  bootstrap_comm_.destroy();
  core_.destroy();
}

CallLocks::CallLocks(std::vector<CommPtr>& comms) : comms_(comms) {
  std::sort(comms.begin(), comms.end());
  comms.erase(std::unique(comms.begin(), comms.end()), comms.end());
  for (const CommPtr& comm : comms) comm->call_mutex.lock();
}

CallLocks::~CallLocks() {
  for (const CommPtr& comm : comms_) comm->call_mutex.unlock();
}

ncclComm_t make_handle(CommPtr comm) {
  // Aligned like an address, for clients that keep flags in the low bits.
  static std::atomic<std::uintptr_t> next{0x1000};
  const std::uintptr_t number = next.fetch_add(16);
  per_process<Registry>().insert(number, std::move(comm));
  return reinterpret_cast<ncclComm_t>(number);
}

void drop_handle(ncclComm_t handle) {
  per_process<Registry>().erase(reinterpret_cast<std::uintptr_t>(handle));
}

CommPtr look_up(ncclComm_t handle) {
  const auto& registry = per_process<Registry>();
  auto& latest = per_thread<LatestLookUp>();
  if (latest.handle != handle || latest.registry != &registry) {
    const auto found = registry.find(reinterpret_cast<std::uintptr_t>(handle));
    if (!found) return nullptr;
    latest = {&registry, handle, *found};
  }
  return latest.comm.lock();
}

CommPtr find(ncclComm_t handle) {
  if (CommPtr comm = look_up(handle)) return comm;
  if (handle == nullptr) refuse("comm is null");
  refuse("comm has been destroyed or aborted, or belongs to the parent process or another library");
}

}  // namespace allfold::nccl

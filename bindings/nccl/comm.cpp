#include "comm.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "../torch/unhandled.hpp"
#include "storage.hpp"

namespace allfold::nccl {
namespace {

using Registry = Numbered<CommPtr>;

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
    case Phase::joining: refuse_in_progress();
    case Phase::not_joined: throw Failure(*failure());
    case Phase::ended: refuse("comm has been destroyed or aborted");
    default: return core_;
  }
}

Communicator& Comm::at_rest() {
  if (jobs_.load() != 0) refuse_in_progress();
  return joined();
}

void Comm::reopen() {
  at_rest();
  if (advance(Phase::shrunk, Phase::open)) hold_failed_calls();
  if (phase() == Phase::finalized) fail(ncclInvalidUsage, {"comm has been finalized"});
  if (phase() == Phase::revoked)
    fail(ncclInvalidUsage, {"comm has been revoked; split or shrink it to carry on"});
}

void Comm::hold_failed_calls() const {
  if (!core_.error()) core_.hold_failed_calls(adapters::watch_unhandled(is_watched_));
}

void Comm::release_streams() const {
  const std::lock_guard lock(mutex_);
  core_.hold_failed_calls(nullptr);
}

std::optional<Failure> Comm::failure() const {
  if (const std::lock_guard lock(mutex_); outcome_) return outcome_;
  if (phase() != Phase::open) return std::nullopt;
  const std::optional<Error> error = core_.error();
  return error ? std::optional{Failure{*error}} : std::nullopt;
}

void Comm::adopt(Communicator core) {
  const std::lock_guard lock(mutex_);
  core_ = std::move(core);
}

void Comm::adopt_go_between(Communicator go_between) {
  const std::lock_guard lock(mutex_);
  go_between_ = std::move(go_between);
}

void Comm::conclude(const std::optional<Failure>& outcome) {
  if (phase() == Phase::joining) {
    go_between_.destroy();
    // It may have joined in a group in which another failed.
    if (outcome) core_.destroy();
  }
  const std::lock_guard lock(mutex_);
  if (phase() == Phase::not_joined) return;
  outcome_ = outcome;
  if (!outcome && phase() == Phase::joining && core_) hold_failed_calls();
  advance(Phase::joining, outcome ? Phase::not_joined : Phase::open);
}

void Comm::interrupt() {
  const std::lock_guard lock(mutex_);
  core_.abort();
  go_between_.abort();
}

void Comm::end(bool by_force) {
  if (phase_.exchange(Phase::ended) == Phase::joining || by_force) {
    // Again and again: a job may be between two steps, where there is nothing to interrupt.
    for (interrupt(); !turn.try_lock(); interrupt())
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
  } else {
    turn.lock();
  }
  const std::lock_guard lock(turn, std::adopt_lock);
  go_between_.destroy();
  core_.destroy();
}

Turns::Turns(std::vector<CommPtr>& comms) : comms_(comms) {
  std::sort(comms.begin(), comms.end());
  comms.erase(std::unique(comms.begin(), comms.end()), comms.end());
  for (const CommPtr& comm : comms) comm->turn.lock();
}

Turns::~Turns() {
  for (const CommPtr& comm : comms_) comm->turn.unlock();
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

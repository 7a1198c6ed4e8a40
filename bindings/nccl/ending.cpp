// Finalizing, revoking, destroying and aborting. As in NCCL, each accepts a null communicator.
#include <chrono>
#include <future>

#include "entry.hpp"
#include "group.hpp"

namespace allfold::nccl {
namespace {

using NcclPhase = Comm::NcclPhase;

/// How long an abort waits for the communicator's memory to be freed.
constexpr std::chrono::milliseconds longest_abort{500};

/// Waits until the calls made so far have finished or been cut short.
ncclResult_t drain(const CommPtr& comm, bool reports_failure) {
  const auto wait = [=] {
    try {
      comm->joined().synchronize();
    } catch (const Error&) {
      if (reports_failure) throw;
    }
  };
  // The CPU's calls are done by the time that they return.
  const bool blocking = comm->blocking() || comm->joined().device().is_cpu();
  return submit_ending(
      [=] { return run_together({{.comm = comm, .blocking = blocking, .finish = wait}}); });
}

[[noreturn]] void refuse_second_ending(const Comm& comm) {
  refuse("comm has already been ", comm.phase() == NcclPhase::revoked ? "revoked" : "finalized");
}

ncclResult_t finalize(const CommPtr& comm) {
  comm->idle();
  if (comm->advance(NcclPhase::open, NcclPhase::finalized)) return drain(comm, true);
  if (comm->advance(NcclPhase::shrunk, NcclPhase::finalized)) return drain(comm, false);
  refuse_second_ending(*comm);
}

ncclResult_t revoke(const CommPtr& comm, int flags) {
  if (flags != NCCL_REVOKE_DEFAULT) refuse("flags is ", flags, ", not NCCL_REVOKE_DEFAULT");
  comm->joined();
  if (!comm->advance(NcclPhase::open, NcclPhase::revoked) &&
      !comm->advance(NcclPhase::shrunk, NcclPhase::revoked))
    refuse_second_ending(*comm);
  comm->interrupt();
  return drain(comm, false);
}

/// The handle lasts to the end, so that another thread can abort a destruction that is stuck.
ncclResult_t destroy(ncclComm_t handle) {
  const CommPtr comm = find(handle);
  // At once: in a group, an earlier ending may wait for calls that are queued behind these.
  comm->release_streams();
  return submit_ending([=] {
    comm->end(false);
    drop_handle(handle);
    return ncclSuccess;
  });
}

/// Memory can be freed only once the kernels have run, and those may be queued behind another
/// communicator's, which the caller will abort next. So a thread frees it, if need be later.
void abort_and_free(ncclComm_t handle) {
  const CommPtr comm = find(handle);
  drop_handle(handle);
  comm->interrupt();
  const auto freed = std::make_shared<std::promise<void>>();
  const std::future<void> has_freed = freed->get_future();
  const auto free_memory = [=] {
    guarded("ncclCommAbort", [&] { comm->end(true); });
    freed->set_value();
  };
  std::thread thread;
  try {
    thread = start_background(free_memory);
  } catch (const NcclFailure&) {
    return free_memory();
  }
  if (has_freed.wait_for(longest_abort) == std::future_status::ready) {
    thread.join();
  } else {
    thread.detach();
  }
}

}  // namespace
}  // namespace allfold::nccl

using namespace allfold::nccl;

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return comm == nullptr ? ncclSuccess : groupable(__func__, [&] { return finalize(find(comm)); });
}
ALLFOLD_PROFILING_NAME(ncclCommFinalize);

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  return comm == nullptr ? ncclSuccess
                         : groupable(__func__, [&] { return revoke(find(comm), flags); });
}
ALLFOLD_PROFILING_NAME(ncclCommRevoke);

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return comm == nullptr ? ncclSuccess : guarded(__func__, [&] { return destroy(comm); });
}
ALLFOLD_PROFILING_NAME(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return comm == nullptr ? ncclSuccess : guarded(__func__, [&] { abort_and_free(comm); });
}
ALLFOLD_PROFILING_NAME(ncclCommAbort);

// Freeing a communicator's GPU memory for a while, and counting it.
#include "entry.hpp"
#include "group.hpp"

namespace allfold::nccl {
namespace {

ncclResult_t set_suspended(const CommPtr& comm, bool suspended) {
  const Communicator& core = comm->open();
  // Here, so that a slip is not recorded as the communicator's failure. In a group, an earlier call
  // may yet change the state.
  if (!in_group() && core.is_suspended() == suspended)
    fail(ncclInvalidUsage, {suspended ? "comm is already suspended" : "comm is not suspended"});
  return submit_set_up({.comm = comm, .blocking = comm->blocking(), .finish = [=] {
                          suspended ? comm->joined().suspend() : comm->joined().resume();
                        }});
}

std::uint64_t statistic(const Communicator& core, ncclCommMemStat_t which) {
  switch (which) {
    case ncclStatGpuMemSuspend:
    case ncclStatGpuMemTotal: return core.gpu_memory_bytes();
    case ncclStatGpuMemSuspended: return core.is_suspended() ? 1 : 0;
    case ncclStatGpuMemPersist: return 0;
  }
  refuse("statistic has the unknown value ", static_cast<int>(which));
}

}  // namespace
}  // namespace allfold::nccl

using namespace allfold::nccl;

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
  return groupable(__func__, [&] {
    const CommPtr found = find(comm);
    return (flags & NCCL_SUSPEND_MEM) != 0 ? set_suspended(found, true) : ncclSuccess;
  });
}
ALLFOLD_PROFILING_NAME(ncclCommSuspend);

ncclResult_t ncclCommResume(ncclComm_t comm) {
  return groupable(__func__, [&] { return set_suspended(find(comm), false); });
}
ALLFOLD_PROFILING_NAME(ncclCommResume);

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t which, uint64_t* value) {
  return guarded(__func__,
                 [&] { required("value", value) = statistic(find(comm)->joined(), which); });
}
ALLFOLD_PROFILING_NAME(ncclCommMemStats);

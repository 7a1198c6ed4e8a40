// Allocation and registration, and freeing a communicator's GPU memory for a while.
#include "allfold/memory.hpp"

#include "allfold/system.hpp"
#include "entry.hpp"
#include "group.hpp"

namespace allfold::nccl {
namespace {

/// It gives no owner, so zero-copy stays off: the caller may free the memory as soon as it has
/// deregistered it, and a peer cannot unmap it while one of its kernels waits.
Registration register_buffer(Comm& comm, const void* buffer, std::size_t bytes) {
  // Its set-up is in the same group. A registration is only a hint, so it can be left out.
  if (in_group() && comm.phase() == Comm::NcclPhase::joining) return nullptr;
  Communicator& core = comm.idle();
  const std::lock_guard lock(comm.call_mutex);
  return core.register_buffer({buffer, bytes, DataType::uint8});
}

ncclResult_t set_suspended(const CommPtr& comm, bool suspended) {
  const Communicator& core = comm->open();
  // Here, so that a mistake is not recorded as the communicator's failure. In a group, an earlier
  // call may yet change the state.
  if (!in_group() && core.is_suspended() == suspended)
    fail(ncclInvalidUsage, suspended ? "comm is already suspended" : "comm is not suspended");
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

ncclResult_t ncclMemAlloc(void** memory, size_t bytes) {
  return guarded(__func__, [&] {
    required("memory", memory) = nullptr;
    *memory = allfold::allocate_exportable(bytes, allfold::strict_default_device());
  });
}
ALLFOLD_PROFILING_NAME(ncclMemAlloc);

ncclResult_t ncclMemFree(void* memory) {
  return guarded(__func__, [&] { allfold::deallocate(memory); });
}
ALLFOLD_PROFILING_NAME(ncclMemFree);

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t bytes, void** handle) {
  return guarded(__func__, [&] {
    static std::atomic<std::uintptr_t> made{0};
    required("handle", handle) = nullptr;
    const CommPtr owner = find(comm);
    const std::uintptr_t number = ++made;
    owner->registrations.insert(number, register_buffer(*owner, buffer, bytes));
    *handle = reinterpret_cast<void*>(number);
  });
}
ALLFOLD_PROFILING_NAME(ncclCommRegister);

// It never waits for the call mutex: PyTorch calls it on the way to aborting a call that is stuck.
ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return guarded(__func__, [&] {
    const CommPtr owner = find(comm);
    if (handle != nullptr && !owner->registrations.erase(reinterpret_cast<std::uintptr_t>(handle)))
      fail(ncclInvalidUsage, "handle is not a registration of this communicator");
  });
}
ALLFOLD_PROFILING_NAME(ncclCommDeregister);

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t bytes,
                                    ncclWindow_t* window, int /*flags*/) {
  return groupable(__func__, [&] {
    required("window", window) = nullptr;
    if (bytes == 0) refuse("bytes is 0");
    // With no window to deregister it by, the registration cannot be kept.
    register_buffer(*find(comm), buffer, bytes);
  });
}
ALLFOLD_PROFILING_NAME(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return guarded(__func__, [&] {
    find(comm);
    if (window != nullptr) refuse("window is not from ncclCommWindowRegister");
  });
}
ALLFOLD_PROFILING_NAME(ncclCommWindowDeregister);

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t /*window*/, void** buffer) {
  return guarded(__func__, [&] {
    find(comm);
    required("buffer", buffer) = nullptr;
  });
}
ALLFOLD_PROFILING_NAME(ncclWinGetUserPtr);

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

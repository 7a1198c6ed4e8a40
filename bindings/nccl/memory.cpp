// Allocation and registration.
#include "allfold/memory.hpp"

#include "allfold/system.hpp"
#include "entry.hpp"
#include "group.hpp"

namespace allfold::nccl {
namespace {

/// It lends nothing: the caller may free the memory as soon as it has deregistered it, and a peer
/// cannot unmap it while one of its kernels waits.
Registration register_buffer(Comm& comm, const void* buffer, std::size_t bytes) {
  // Its set-up is in the same group. A registration is only a hint, so it can be left out.
  if (in_group() && comm.phase() == Comm::Phase::joining) return nullptr;
  Communicator& core = comm.at_rest();
  const std::lock_guard turn(comm.turn);
  return core.register_buffer({buffer, bytes, DataType::uint8});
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

// It never waits for the turn: PyTorch calls it on the way to aborting a call that is stuck.
ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return guarded(__func__, [&] {
    const CommPtr owner = find(comm);
    if (handle != nullptr && !owner->registrations.erase(reinterpret_cast<std::uintptr_t>(handle)))
      fail(ncclInvalidUsage, {"handle is not a registration of this communicator"});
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

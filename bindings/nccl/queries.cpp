// Questions about the library, its failures and its communicators.
#include <dlfcn.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "comm.hpp"
#include "entry.hpp"
#include "storage.hpp"

namespace allfold::nccl {
namespace {

/// Calls a function that returns 0 for success. False if it fails or is missing.
template <class... Arguments>
bool succeeds(void* library, const char* name, Arguments... arguments) {
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

/// The number that NVML and `nvidia-smi` give to a CUDA device, whatever CUDA_VISIBLE_DEVICES
/// hides. It is -1 for the CPU's index, or if NVML is missing. This library links neither CUDA's
/// driver nor NVML, so both are found at run time.
int nvml_index(int cuda_device) {
  if (cuda_device < 0) return -1;
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  static void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  static const bool has_started = succeeds(nvml, "nvmlInit_v2");
  int device = 0;
  std::array<char, 32> bus{};
  void* handle = nullptr;
  unsigned index = 0;
  const bool found =
      has_started && succeeds(driver, "cuDeviceGet", &device, cuda_device) &&
      succeeds(driver, "cuDeviceGetPCIBusId", bus.data(), static_cast<int>(bus.size()), device) &&
      succeeds(nvml, "nvmlDeviceGetHandleByPciBusId_v2", bus.data(), &handle) &&
      succeeds(nvml, "nvmlDeviceGetIndex", handle, &index);
  return found ? static_cast<int>(index) : -1;
}

/// The start of `ncclCommProperties_t`. Apart from the hash, the rest describes the device API, and
/// zero means none.
struct CommProperties {
  std::size_t size;
  unsigned magic;
  unsigned version;
  int rank;
  int ranks;
  int cuda_device;
  int nvml_device;
};

/// Where `commHash` lies, in the versions that are long enough to have it.
constexpr std::size_t hash_at = 56;
/// Far beyond that of any release of NCCL.
constexpr std::size_t longest_properties = 4096;

ncclResult_t state_of(const Comm& comm) {
  if (comm.in_progress()) return ncclInProgress;
  const std::optional<NcclFailure> failure = comm.failure();
  if (!failure) return ncclSuccess;
  comm.note_watchdog();
  remember(failure->what());
  return failure->result();
}

}  // namespace
}  // namespace allfold::nccl

using namespace allfold::nccl;

ncclResult_t ncclGetVersion(int* version) {
  return guarded(__func__, [&] { required("version", version) = NCCL_VERSION_CODE; });
}
ALLFOLD_PROFILING_NAME(ncclGetVersion);

// Some clients show nothing but this, so it says where the rest is.
#define ALLFOLD_WITH_HINT(text) text " (Allfold prints the cause under NCCL_DEBUG=WARN)"

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return ALLFOLD_WITH_HINT("CUDA failed");
    case ncclSystemError: return ALLFOLD_WITH_HINT("the system refused a resource");
    case ncclInternalError: return ALLFOLD_WITH_HINT("internal error");
    case ncclInvalidArgument: return ALLFOLD_WITH_HINT("invalid argument");
    case ncclInvalidUsage: return ALLFOLD_WITH_HINT("invalid usage");
    case ncclRemoteError: return ALLFOLD_WITH_HINT("a rank died, left or aborted");
    case ncclInProgress: return "in progress";
    case ncclTimeout: return ALLFOLD_WITH_HINT("a rank did not arrive before the timeout");
    default: return "unknown result code";
  }
}
ALLFOLD_PROFILING_NAME(ncclGetErrorString);

const char* ncclGetLastError(ncclComm_t comm) {
  try {
    const CommPtr found = look_up(comm);
    const std::optional<NcclFailure> failure = found ? found->failure() : std::nullopt;
    const std::string message = failure ? failure->what() : latest_message();
    std::string& shown = per_thread<ThreadStrings>().last_error;
    // Asking twice in one printf must not move the text.
    if (shown != message) shown = message;
    return shown.c_str();
  } catch (...) {
    return "out of memory";
  }
}
ALLFOLD_PROFILING_NAME(ncclGetLastError);

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return guarded(__func__, [&] { required("state", state) = state_of(*find(comm)); });
}
ALLFOLD_PROFILING_NAME(ncclCommGetAsyncError);

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return guarded(__func__, [&] { required("size", size) = find(comm)->joined().size(); });
}
ALLFOLD_PROFILING_NAME(ncclCommCount);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return guarded(__func__, [&] { required("rank", rank) = find(comm)->joined().rank(); });
}
ALLFOLD_PROFILING_NAME(ncclCommUserRank);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return guarded(__func__,
                 [&] { required("device", device) = find(comm)->joined().device().index(); });
}
ALLFOLD_PROFILING_NAME(ncclCommCuDevice);

// NCCL declares the rest with its device API. This is how a client learns that there is none.

extern "C" ALLFOLD_API ncclResult_t ncclCommQueryProperties(ncclComm_t comm, void* out) {
  return guarded(__func__, [&] {
    const CommPtr found = find(comm);
    const allfold::Communicator& core = found->joined();
    auto* properties = static_cast<CommProperties*>(out);
    check_initialized("properties", properties, sizeof(CommProperties),
                      "NCCL_COMM_PROPERTIES_INITIALIZER");
    if (properties->size > longest_properties)
      refuse("properties' size is ", properties->size, ", but the limit is ", longest_properties);
    properties->rank = core.rank();
    properties->ranks = core.size();
    properties->cuda_device = core.device().index();
    properties->nvml_device = nvml_index(core.device().index());
    std::memset(properties + 1, 0, properties->size - sizeof(CommProperties));
    const std::uint64_t hash = core.hash();
    if (properties->size >= hash_at + sizeof hash)
      std::memcpy(static_cast<std::byte*>(out) + hash_at, &hash, sizeof hash);
  });
}
ALLFOLD_PROFILING_NAME(ncclCommQueryProperties);

extern "C" ALLFOLD_API ncclTeam_t ncclTeamWorld(ncclComm_t comm) {
  ncclTeam_t team{};
  guarded(__func__, [&] {
    const CommPtr found = find(comm);
    team = {found->joined().size(), found->joined().rank(), 1};
  });
  return team;
}
ALLFOLD_PROFILING_NAME(ncclTeamWorld);

extern "C" ALLFOLD_API int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank) {
  int in_world = -1;
  guarded(__func__, [&] {
    const CommPtr found = find(comm);
    const std::int64_t place =
        found->joined().rank() + (std::int64_t{rank} - team.rank) * team.stride;
    if (place < 0 || place >= found->joined().size())
      refuse("rank is ", rank, ", which is not in the team");
    in_world = static_cast<int>(place);
  });
  return in_world;
}
ALLFOLD_PROFILING_NAME(ncclTeamRankToWorld);

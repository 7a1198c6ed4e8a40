// What NCCL has and Allfold lacks. It is exported so that every client loads, and says so if
// called.
#include <cstddef>

#include "entry.hpp"

namespace allfold::nccl {
namespace {

constexpr const char* device_api = "NCCL's device API or symmetric memory; use collectives instead";
constexpr const char* one_sided = "one-sided calls; use ncclSend and ncclRecv instead";

ncclResult_t unsupported(const char* function, const char* feature) {
  return groupable(function, [&] { fail(ncclInvalidUsage, "Allfold does not support ", feature); });
}

}  // namespace
}  // namespace allfold::nccl

using namespace allfold::nccl;

// These read no argument, and the caller removes its own, so they need not declare any.
#define ALLFOLD_LACKS(function, feature)                                                     \
  extern "C" ALLFOLD_API ncclResult_t function() { return unsupported(#function, feature); } \
  ALLFOLD_PROFILING_NAME(function)

// These have no way to return an error, so they give an empty team or -1.
#define ALLFOLD_LACKS_VALUE(function, value)          \
  extern "C" ALLFOLD_API decltype(value) function() { \
    unsupported(#function, device_api);               \
    return value;                                     \
  }                                                   \
  ALLFOLD_PROFILING_NAME(function)

ALLFOLD_LACKS(ncclDevCommCreate, device_api);
ALLFOLD_LACKS(ncclDevCommDestroy, device_api);
ALLFOLD_LACKS(ncclGetCftDeviceLeInfo, device_api);
ALLFOLD_LACKS(ncclGetLsaDevicePointer, device_api);
ALLFOLD_LACKS(ncclGetLsaMultimemDevicePointer, device_api);
ALLFOLD_LACKS(ncclGetMultimemDeviceLeInfo, device_api);
ALLFOLD_LACKS(ncclGetMultimemDevicePointer, device_api);
ALLFOLD_LACKS(ncclGetPeerDeviceLeInfo, device_api);
ALLFOLD_LACKS(ncclGetPeerDevicePointer, device_api);
ALLFOLD_LACKS(ncclGinBarrierCreateRequirement, device_api);
ALLFOLD_LACKS(ncclGinInboxA2ACreateRequirement, device_api);
ALLFOLD_LACKS(ncclGinOutboxCreateRequirement, device_api);
ALLFOLD_LACKS(ncclLLA2ACreateRequirement, device_api);
ALLFOLD_LACKS(ncclLsaBarrierCreateRequirement, device_api);
ALLFOLD_LACKS_VALUE(ncclLLA2ACalcSlots, -1);
ALLFOLD_LACKS_VALUE(ncclTeamRankToLsa, -1);
ALLFOLD_LACKS_VALUE(ncclTeamCft, ncclTeam_t{});
ALLFOLD_LACKS_VALUE(ncclTeamCftMultimem, ncclTeam_t{});
ALLFOLD_LACKS_VALUE(ncclTeamLsa, ncclTeam_t{});
ALLFOLD_LACKS_VALUE(ncclTeamRail, ncclTeam_t{});

ALLFOLD_LACKS(ncclPutSignal, one_sided);
ALLFOLD_LACKS(ncclSignal, one_sided);
ALLFOLD_LACKS(ncclWaitSignal, one_sided);

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config) {
  return guarded(__func__, [&] {
    check_initialized("config", config, offsetof(ncclEncryptionConfig_t, psk),
                      "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    if (config->mode != NCCL_ENCRYPTION_MODE_NONE)
      fail(ncclInvalidUsage, "Allfold does not support encryption");
  });
}
ALLFOLD_PROFILING_NAME(ncclSetEncryption);

// They make NCCL read NCCL_DEBUG again, which Allfold does each time that it matters.
extern "C" ALLFOLD_API void ncclResetDebugInit() {}
ALLFOLD_PROFILING_NAME(ncclResetDebugInit);
extern "C" ALLFOLD_API void ncclResetDebugInitInternal() {}

// What NCCL has and Allfold lacks. It is exported so that every client loads, and says so if
// called.
#include <cstddef>
#include <cstdio>

#include "entry.hpp"
#include "team.hpp"

namespace allfold::nccl {
namespace {

constexpr const char* device_api = "NCCL's device API or symmetric memory; use collectives instead";
constexpr const char* one_sided = "one-sided calls; use ncclSend and ncclRecv instead";
constexpr const char* suspension = "suspending a communicator, or counting its memory";
constexpr const char* parameters = "NCCL's parameters; its own settings are ALLFOLD_* variables";

ncclResult_t lack(const char* function, const char* feature) {
  return groupable(function, [&] {
    fail(ncclInvalidUsage, {"Allfold does not support ", feature});
  });
}

/// The start of `ncclEncryptionConfig_t`.
struct Encryption {
  std::size_t size;
  unsigned magic;
  unsigned version;
  int mode;
};

}  // namespace
}  // namespace allfold::nccl

using namespace allfold::nccl;

// These read no argument, and the caller removes its own, so they need not declare any.
#define ALLFOLD_LACKS(function, feature)                                              \
  extern "C" ALLFOLD_API ncclResult_t function() { return lack(#function, feature); } \
  ALLFOLD_PROFILING_NAME(function)

// These have no way to return an error, so they give an empty team or -1.
#define ALLFOLD_LACKS_VALUE(function, value)          \
  extern "C" ALLFOLD_API decltype(value) function() { \
    lack(#function, device_api);                      \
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
ALLFOLD_LACKS(ncclWinGetUserPtr, device_api);
ALLFOLD_LACKS_VALUE(ncclLLA2ACalcSlots, -1);
ALLFOLD_LACKS_VALUE(ncclTeamRankToLsa, -1);
ALLFOLD_LACKS_VALUE(ncclTeamCft, Team{});
ALLFOLD_LACKS_VALUE(ncclTeamCftMultimem, Team{});
ALLFOLD_LACKS_VALUE(ncclTeamLsa, Team{});
ALLFOLD_LACKS_VALUE(ncclTeamRail, Team{});

ALLFOLD_LACKS(ncclPutSignal, one_sided);
ALLFOLD_LACKS(ncclSignal, one_sided);
ALLFOLD_LACKS(ncclWaitSignal, one_sided);

ALLFOLD_LACKS(ncclCommMemStats, suspension);
ALLFOLD_LACKS(ncclCommResume, suspension);
ALLFOLD_LACKS(ncclCommSuspend, suspension);

ALLFOLD_LACKS(ncclParamBind, parameters);
ALLFOLD_LACKS(ncclParamGet, parameters);
ALLFOLD_LACKS(ncclParamGetAllParameterKeys, parameters);
ALLFOLD_LACKS(ncclParamGetI8, parameters);
ALLFOLD_LACKS(ncclParamGetI16, parameters);
ALLFOLD_LACKS(ncclParamGetI32, parameters);
ALLFOLD_LACKS(ncclParamGetI64, parameters);
ALLFOLD_LACKS(ncclParamGetParameter, parameters);
ALLFOLD_LACKS(ncclParamGetStr, parameters);
ALLFOLD_LACKS(ncclParamGetU8, parameters);
ALLFOLD_LACKS(ncclParamGetU16, parameters);
ALLFOLD_LACKS(ncclParamGetU32, parameters);
ALLFOLD_LACKS(ncclParamGetU64, parameters);

extern "C" ALLFOLD_API void ncclParamDumpAll() {
  std::fprintf(stderr, "allfold: Allfold does not support %s\n", parameters);
}
ALLFOLD_PROFILING_NAME(ncclParamDumpAll);

extern "C" ALLFOLD_API ncclResult_t ncclSetEncryption(const void* config) {
  return guarded(__func__, [&] {
    const auto* wish = static_cast<const Encryption*>(config);
    check_initialized("config", wish, sizeof(Encryption), "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    if (wish->mode != 0) fail(ncclInvalidUsage, {"Allfold does not support encryption"});
  });
}
ALLFOLD_PROFILING_NAME(ncclSetEncryption);

// They make NCCL read NCCL_DEBUG again, which Allfold does each time that it matters.
extern "C" ALLFOLD_API void ncclResetDebugInit() {}
ALLFOLD_PROFILING_NAME(ncclResetDebugInit);
extern "C" ALLFOLD_API void ncclResetDebugInitInternal() {}

// Allfold's C API: the host interface of NCCL 2.32, with the same names, values and layouts.
// docs/nccl.md is its manual. Link with lib/allfold/libnccl.so.2, or CMake's allfold::nccl.
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

// Programs written for NCCL get CUDA's declarations through this header. None is needed here.
#if defined(__has_include) && !defined(ALLFOLD_NCCL_NO_CUDA_HEADERS)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#ifdef __cplusplus
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif
#endif
#endif
#ifndef CUDART_VERSION
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 3
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23203
/// The code of a version. Up to 2.8 it had one digit less.
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + 100 * (minor) + (patch))

#ifdef __cplusplus
// So that a wrong value can be passed, and refused, without undefined behaviour.
#define ALLFOLD_NCCL_ENUM enum : int
extern "C" {
#else
#define ALLFOLD_NCCL_ENUM enum
#endif
#pragma GCC visibility push(default)

// Results

// clang-format off
typedef ALLFOLD_NCCL_ENUM {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,      ///< The system refused memory, descriptors or a thread.
  ncclInternalError = 3,
  ncclInvalidArgument = 4,  ///< Nothing was sent or written; the communicator still works.
  ncclInvalidUsage = 5,     ///< Ranks disagree, or the call is out of place or not supported.
  ncclRemoteError = 6,      ///< A rank died, left or aborted.
  ncclInProgress = 7,       ///< No failure: poll ncclCommGetAsyncError.
  ncclTimeout = 8,          ///< Ranks are alive but did not arrive within ALLFOLD_TIMEOUT.
  ncclNumResults = 9
} ncclResult_t;
// clang-format on

typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

const char* ncclGetErrorString(ncclResult_t result);
/// The whole message: of `comm`'s failure if it has one, else of this thread's latest, else of the
/// process's. `comm` may be null. The text lasts until this thread asks again.
const char* ncclGetLastError(ncclComm_t comm);
/// Gives NCCL_VERSION_CODE.
ncclResult_t ncclGetVersion(int* version);

// Making communicators. Each is on the current GPU, or on the CPU if there is none or
// ALLFOLD_DEVICE is cpu.

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

// Values for two of the fields below.
// clang-format off
typedef ALLFOLD_NCCL_ENUM {
  ncclHostCftDefault = INT_MIN, ncclHostCftEnable = 1, ncclHostCftDisable, ncclHostCftFallback
} ncclHostCftMode_t;
typedef ALLFOLD_NCCL_ENUM {
  ncclNvlsHostModeDefault = INT_MIN, ncclNvlsHostModeEnable = 0, ncclNvlsHostModeDisableTransport,
  ncclNvlsHostModeDisableSymmetricMultimem, ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;
// clang-format on

/// Start from NCCL_CONFIG_INITIALIZER. The shorter and longer forms of other versions do too.
typedef struct ncclConfig_v23100 {
  size_t size;
  unsigned int magic, version;
  /// 0: what waits for other ranks to set up, or for the GPU, returns ncclInProgress instead.
  int blocking;
  // The rest tunes NCCL, and is ignored.
  int cgaClusterSize, minCTAs, maxCTAs;
  const char* netName;
  int splitShare, trafficClass;
  const char* commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
  int graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering, launchOrderImplicit, numRmaSig;
  int rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                  \
  {                                                                                              \
    sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, \
        NULL, INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,      \
        INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN          \
  }

/// Make it on one rank, and hand its bytes to the others by any means.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
/// Joins as `rank` of `size`, and waits for the others. Every `config` may be null.
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
/// The same with the first of `ids`.
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config);
/// Makes every rank in this process: rank i on GPU `devices[i]`, or on GPU i if that is null.
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices);

#define NCCL_SPLIT_NOCOLOR (-1)
/// Ranks that pass the same `color` form a new communicator, ordered by `key`, then by rank.
/// Every rank calls it; with NCCL_SPLIT_NOCOLOR it gets null.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config);

#define NCCL_SHRINK_DEFAULT 0
/// First ends the calls that are under way on the old communicator.
#define NCCL_SHRINK_ABORT 1
/// A new communicator without the ranks in `exclude`, nor those that died or left. Every other
/// rank calls it; it works after a failure.
ncclResult_t ncclCommShrink(ncclComm_t comm, int* exclude, int exclude_count, ncclComm_t* child,
                            ncclConfig_t* config, int flags);

/// An id for ncclCommGrow.
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id);
/// A new communicator of `size` ranks. Those of `comm` keep their numbers and pass `rank` -1, and
/// at least one of them passes `id`. Newcomers pass a null `comm`, `id` and their rank.
ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId* id, int rank,
                          ncclComm_t* child, ncclConfig_t* config);

// Asking about them

ncclResult_t ncclCommCount(ncclComm_t comm, int* size);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank);
/// Gives -1 on the CPU.
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device);
/// Gives ncclSuccess, ncclInProgress or the first failure. Never waits, and suits any thread. A GPU
/// call that has failed still holds its stream afterwards: abort, revoke, shrink or destroy `comm`.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);

// Ending them. None of these needs a peer.

/// Waits for the calls made so far, and refuses new ones.
ncclResult_t ncclCommFinalize(ncclComm_t comm);
/// Finishes pending calls, and frees everything.
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/// Fails the communicator on every rank, and frees it. Suits any thread, also during set-up.
ncclResult_t ncclCommAbort(ncclComm_t comm);
#define NCCL_REVOKE_DEFAULT 0
/// Ends the calls under way on every rank, but keeps `comm` for splitting, shrinking or growing.
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

// Memory

/// On the device that a new communicator would get. Other ranks use such memory in place. On a GPU
/// it is mapped with cuMemMap, and can be exported.
ncclResult_t ncclMemAlloc(void** memory, size_t bytes);
ncclResult_t ncclMemFree(void* memory);
/// Says that a buffer will be used often. Optional and local.
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t bytes, void** handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle);

typedef struct ncclWindow_vidmem* ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_GIN_ONLY 4
#define NCCL_WIN_CFT_COUNTED 8
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
/// Checks the buffer and gives a null window, as NCCL does where it has no symmetric memory.
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t bytes,
                                    ncclWindow_t* window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
/// Gives null, likewise.
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** buffer);

#define NCCL_SUSPEND_MEM 1
/// With that flag: finishes pending calls and frees the communicator's GPU memory. Until it is
/// resumed, it refuses calls and its graphs must not be launched. Every rank calls both functions.
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
/// If a rank's GPU has no room, all get ncclSystemError and stay suspended.
ncclResult_t ncclCommResume(ncclComm_t comm);

// clang-format off
typedef ALLFOLD_NCCL_ENUM {
  ncclStatGpuMemSuspend,    ///< The bytes that suspending frees on this rank's GPU.
  ncclStatGpuMemSuspended,  ///< 1 while it is suspended, else 0.
  ncclStatGpuMemPersist,    ///< The bytes that it keeps, which are none.
  ncclStatGpuMemTotal
} ncclCommMemStat_t;
// clang-format on
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t which, uint64_t* value);

// Types and operators. docs/numerics.md gives the exact result of each pair.

// clang-format off
typedef ALLFOLD_NCCL_ENUM {
  ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64,
  ncclFloat16, ncclFloat32, ncclFloat64, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2,
  ncclNumTypes,
  ncclChar = ncclInt8, ncclInt = ncclInt32,
  ncclHalf = ncclFloat16, ncclFloat = ncclFloat32, ncclDouble = ncclFloat64
} ncclDataType_t;

/// Pre-multiplied sums get the values from ncclNumOps up.
typedef ALLFOLD_NCCL_ENUM {
  ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps, ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef ALLFOLD_NCCL_ENUM {
  ncclScalarDevice,        ///< On the communicator's device; read when a collective runs.
  ncclScalarHostImmediate  ///< In host memory; read at once.
} ncclScalarResidence_t;
// clang-format on

/// An operator for `comm` and `type` that multiplies this rank's input by one element, then sums.
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
/// The calls that were given `op` need not have finished.
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

// Calls. On a GPU they are ordered on `stream`; on the CPU they are done when they, or their group,
// return. Where a buffer holds a piece for each rank, `count` is the elements in one piece.
// Buffers may not overlap, except in the in-place form that each call names.

/// In place: `send` is `recv`.
ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
/// Only `root` gets the result; the others' `recv` is ignored. In place: `send` is `recv`.
ncclResult_t ncclReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
/// Rank r gets piece r of the reduction. In place: `recv` is that piece of `send`.
ncclResult_t ncclReduceScatter(const void* send, void* recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
/// Piece r of every `recv` gets rank r's `send`. In place: `send` is this rank's piece.
ncclResult_t ncclAllGather(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream);
/// The same to `root` alone; the others' `recv` is ignored.
ncclResult_t ncclGather(const void* send, void* recv, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream);
/// Rank r gets piece r of `root`'s `send`; the others' `send` is ignored. In place: `root`'s
/// `recv` is its own piece.
ncclResult_t ncclScatter(const void* send, void* recv, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream);
/// Every rank gets `root`'s `send`; the others' `send` is ignored. In place: `send` is `recv`.
ncclResult_t ncclBroadcast(const void* send, void* recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void* in_place, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream);
/// Piece j of rank i's `send` becomes piece i of rank j's `recv`. In place: `send` is `recv`.
ncclResult_t ncclAlltoAll(const void* send, void* recv, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream);
/// Sends to one peer are matched with its receives in order, and must agree in type and count.
/// A send may wait for its receive: put an exchange, or a send to oneself, in a group.
ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/// Until the matching end, this thread's calls and set-ups are checked and queued. Groups nest;
/// the outermost end runs them all at once, or none if one of them was refused.
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

#define NCCL_UNDEF_FLOAT (-1.0F)
/// Start from NCCL_SIM_INFO_INITIALIZER.
typedef struct ncclSimInfo_v22200 {
  size_t size;
  unsigned int magic, version;
  float estimatedTime;
} ncclSimInfo_t;
#define NCCL_SIM_INFO_INITIALIZER \
  { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT }
/// Ends a group without running its collectives, sends and receives. The time is NCCL_UNDEF_FLOAT,
/// which stands for no estimate. With null, it is ncclGroupEnd.
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* estimate);

// The same collectives with settings for one call, or null.

/// Ignored.
typedef struct ncclConfigExt {
  struct ncclConfigExt* next;
  struct {
    int vendorId, optionId;
  } key;
  union {
    int i;
    const char* s;
    void* raw;
  } val;
} ncclConfigExt_t;

/// Start from NCCL_COLLCONFIG_INITIALIZER. Fields without a comment are ignored.
typedef struct ncclCollConfig_v23200 {
  size_t size;
  unsigned int magic, version;
  ncclConfigExt_t* ext;
  int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
  const char* algSelection;
  int forceAlgSelection;
  int CTAPolicy;
  uint64_t userProfilerTag;
  /// Unless null, recorded on the stream just ahead of the call.
  cudaEvent_t launchCompletionEvent;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                               \
  {                                                                                               \
    sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NULL, INT_MIN, INT_MIN, INT_MIN, \
        INT_MIN, NULL, 1, INT_MIN, 0, NULL                                                        \
  }

ncclResult_t ncclAllReduceConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclReduceConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config);
ncclResult_t ncclReduceScatterConfig(const void* send, void* recv, size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAllGatherConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclGatherConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config);
ncclResult_t ncclScatterConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t* config);
ncclResult_t ncclBroadcastConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclAlltoAllConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t* config);

// Encryption, which Allfold lacks

// clang-format off
typedef ALLFOLD_NCCL_ENUM {
  NCCL_ENCRYPTION_MODE_NONE, NCCL_ENCRYPTION_MODE_PSK
} ncclEncryptionMode_t;
// clang-format on
typedef struct ncclEncryptionConfig_v23200 {
  size_t size;
  unsigned int magic, version;
  int mode;
  const char* psk;
} ncclEncryptionConfig_t;
#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                                                        \
  {                                                                                               \
    sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE, \
        NULL                                                                                      \
  }
/// Gives ncclInvalidUsage for any mode but none.
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config);

// Reading NCCL's parameters, which are variables such as NCCL_DEBUG. A text or a list lasts until
// this thread calls the same function again.

typedef struct ncclParamHandle* ncclParamHandle_t;
ncclResult_t ncclParamBind(ncclParamHandle_t* parameter, const char* key);
/// Each of these refuses a parameter of another type.
ncclResult_t ncclParamGetI8(ncclParamHandle_t parameter, int8_t* value);
ncclResult_t ncclParamGetI16(ncclParamHandle_t parameter, int16_t* value);
ncclResult_t ncclParamGetI32(ncclParamHandle_t parameter, int32_t* value);
ncclResult_t ncclParamGetI64(ncclParamHandle_t parameter, int64_t* value);
ncclResult_t ncclParamGetU8(ncclParamHandle_t parameter, uint8_t* value);
ncclResult_t ncclParamGetU16(ncclParamHandle_t parameter, uint16_t* value);
ncclResult_t ncclParamGetU32(ncclParamHandle_t parameter, uint32_t* value);
ncclResult_t ncclParamGetU64(ncclParamHandle_t parameter, uint64_t* value);
ncclResult_t ncclParamGetStr(ncclParamHandle_t parameter, const char** value);
/// The bytes of a value of any type.
ncclResult_t ncclParamGet(ncclParamHandle_t parameter, void* value, int room, int* bytes);
/// A value of any type, as text.
ncclResult_t ncclParamGetParameter(const char* key, const char** value, int* length);
ncclResult_t ncclParamGetAllParameterKeys(const char*** keys, int* count);
/// Prints them on standard output.
void ncclParamDumpAll(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#undef ALLFOLD_NCCL_ENUM

#endif

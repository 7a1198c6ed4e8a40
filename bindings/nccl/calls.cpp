// The calls that move data. The C++ API checks buffers, roots and peers.
#include <dlfcn.h>

#include <cstddef>

#include "entry.hpp"
#include "group.hpp"
#include "operators.hpp"

namespace allfold::nccl {
namespace {

/// The arguments that every call has.
struct CallArguments {
  const char* function;
  std::size_t count;
  ncclDataType_t type;
  ncclComm_t comm;
  cudaStream_t stream;
  const ncclCollConfig_t* config = nullptr;
};

/// The same as the C++ API takes them.
struct CheckedArguments {
  template <class Void>
  [[nodiscard]] BasicBuffer<Void> piece(Void* data) const {
    return {data, count, type};
  }

  /// One for each rank.
  template <class Void>
  [[nodiscard]] BasicBuffer<Void> pieces(Void* data) const {
    std::size_t total = 0;
    if (__builtin_mul_overflow(count, core.size(), &total))
      refuse("count is ", count, ", more than memory holds");
    return {data, total, type};
  }

  [[nodiscard]] ReduceOp op(ncclRedOp_t op) const { return to_op(op, type, comm); }

  const Comm& comm;
  Communicator& core;
  std::size_t count;
  DataType type;
  Stream stream;
};

/// Whoever made the event has loaded CUDA's driver, which this library must not link.
void record(cudaEvent_t event, cudaStream_t stream) {
  using Record = int (*)(cudaEvent_t, cudaStream_t);
  static const auto in_driver = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Record>(driver == nullptr ? nullptr : dlsym(driver, "cuEventRecord"));
  }();
  if (in_driver == nullptr || in_driver(event, stream) != 0)
    fail(ncclUnhandledCudaError, {"could not record config's launchCompletionEvent on the stream"});
}

void apply(const ncclCollConfig_t* config, Device device, cudaStream_t stream) {
  constexpr std::size_t event_at = offsetof(ncclCollConfig_t, launchCompletionEvent);
  // The first version ended before the event.
  check_initialized("config", config, event_at, "NCCL_COLLCONFIG_INITIALIZER");
  if (config->size < sizeof(ncclCollConfig_t) || config->launchCompletionEvent == nullptr) return;
  if (device.is_cpu()) refuse("config has a launchCompletionEvent, but comm is on the cpu");
  record(config->launchCompletionEvent, stream);
}

template <class Call>
ncclResult_t submit(const CallArguments& common, const Call& call) {
  return groupable(common.function, [&] {
    const CommPtr comm = find(common.comm);
    const CheckedArguments checked{*comm, comm->open(), common.count, to_type(common.type),
                                   common.stream};
    if (common.config != nullptr) apply(common.config, checked.core.device(), common.stream);
    note_call(comm);
    const std::lock_guard lock(comm->call_mutex);
    call(checked);
  });
}

ncclResult_t all_reduce(const CallArguments& common, const void* send, void* recv, ncclRedOp_t op) {
  return submit(common, [&](const CheckedArguments& c) {
    c.core.all_reduce(c.piece(send), c.piece(recv), c.op(op), c.stream);
  });
}

ncclResult_t reduce(const CallArguments& common, const void* send, void* recv, ncclRedOp_t op,
                    int root) {
  return submit(common, [&](const CheckedArguments& c) {
    c.core.reduce(c.piece(send), c.piece(recv), c.op(op), root, c.stream);
  });
}

ncclResult_t reduce_scatter(const CallArguments& common, const void* send, void* recv,
                            ncclRedOp_t op) {
  return submit(common, [&](const CheckedArguments& c) {
    c.core.reduce_scatter(c.pieces(send), c.piece(recv), c.op(op), c.stream);
  });
}

ncclResult_t all_gather(const CallArguments& common, const void* send, void* recv) {
  return submit(common, [&](const CheckedArguments& c) {
    c.core.all_gather(c.piece(send), c.pieces(recv), c.stream);
  });
}

ncclResult_t gather(const CallArguments& common, const void* send, void* recv, int root) {
  return submit(common, [&](const CheckedArguments& c) {
    c.core.gather(c.piece(send), c.pieces(recv), root, c.stream);
  });
}

ncclResult_t scatter(const CallArguments& common, const void* send, void* recv, int root) {
  return submit(common, [&](const CheckedArguments& c) {
    c.core.scatter(c.pieces(send), c.piece(recv), root, c.stream);
  });
}

ncclResult_t broadcast(const CallArguments& common, const void* send, void* recv, int root) {
  return submit(common, [&](const CheckedArguments& c) {
    c.core.broadcast(c.piece(send), c.piece(recv), root, c.stream);
  });
}

ncclResult_t all_to_all(const CallArguments& common, const void* send, void* recv) {
  return submit(common, [&](const CheckedArguments& c) {
    c.core.all_to_all(c.pieces(send), c.pieces(recv), c.stream);
  });
}

}  // namespace
}  // namespace allfold::nccl

using namespace allfold::nccl;

ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return all_reduce({__func__, count, type, comm, stream}, send, recv, op);
}
ALLFOLD_PROFILING_NAME(ncclAllReduce);

ncclResult_t ncclAllReduceConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  return all_reduce({__func__, count, type, comm, stream, config}, send, recv, op);
}
ALLFOLD_PROFILING_NAME(ncclAllReduceConfig);

ncclResult_t ncclReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return reduce({__func__, count, type, comm, stream}, send, recv, op, root);
}
ALLFOLD_PROFILING_NAME(ncclReduce);

ncclResult_t ncclReduceConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config) {
  return reduce({__func__, count, type, comm, stream, config}, send, recv, op, root);
}
ALLFOLD_PROFILING_NAME(ncclReduceConfig);

ncclResult_t ncclReduceScatter(const void* send, void* recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce_scatter({__func__, count, type, comm, stream}, send, recv, op);
}
ALLFOLD_PROFILING_NAME(ncclReduceScatter);

ncclResult_t ncclReduceScatterConfig(const void* send, void* recv, size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t* config) {
  return reduce_scatter({__func__, count, type, comm, stream, config}, send, recv, op);
}
ALLFOLD_PROFILING_NAME(ncclReduceScatterConfig);

ncclResult_t ncclAllGather(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return all_gather({__func__, count, type, comm, stream}, send, recv);
}
ALLFOLD_PROFILING_NAME(ncclAllGather);

ncclResult_t ncclAllGatherConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  return all_gather({__func__, count, type, comm, stream, config}, send, recv);
}
ALLFOLD_PROFILING_NAME(ncclAllGatherConfig);

ncclResult_t ncclGather(const void* send, void* recv, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return gather({__func__, count, type, comm, stream}, send, recv, root);
}
ALLFOLD_PROFILING_NAME(ncclGather);

ncclResult_t ncclGatherConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config) {
  return gather({__func__, count, type, comm, stream, config}, send, recv, root);
}
ALLFOLD_PROFILING_NAME(ncclGatherConfig);

ncclResult_t ncclScatter(const void* send, void* recv, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return scatter({__func__, count, type, comm, stream}, send, recv, root);
}
ALLFOLD_PROFILING_NAME(ncclScatter);

ncclResult_t ncclScatterConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t* config) {
  return scatter({__func__, count, type, comm, stream, config}, send, recv, root);
}
ALLFOLD_PROFILING_NAME(ncclScatterConfig);

ncclResult_t ncclBroadcast(const void* send, void* recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return broadcast({__func__, count, type, comm, stream}, send, recv, root);
}
ALLFOLD_PROFILING_NAME(ncclBroadcast);

ncclResult_t ncclBroadcastConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  return broadcast({__func__, count, type, comm, stream, config}, send, recv, root);
}
ALLFOLD_PROFILING_NAME(ncclBroadcastConfig);

ncclResult_t ncclAlltoAll(const void* send, void* recv, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return all_to_all({__func__, count, type, comm, stream}, send, recv);
}
ALLFOLD_PROFILING_NAME(ncclAlltoAll);

ncclResult_t ncclAlltoAllConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t* config) {
  return all_to_all({__func__, count, type, comm, stream, config}, send, recv);
}
ALLFOLD_PROFILING_NAME(ncclAlltoAllConfig);

ncclResult_t ncclBcast(void* in_place, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return broadcast({__func__, count, type, comm, stream}, in_place, in_place, root);
}
ALLFOLD_PROFILING_NAME(ncclBcast);

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit({__func__, count, type, comm, stream},
                [&](const CheckedArguments& c) { c.core.send(c.piece(data), peer, c.stream); });
}
ALLFOLD_PROFILING_NAME(ncclSend);

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({__func__, count, type, comm, stream},
                [&](const CheckedArguments& c) { c.core.recv(c.piece(data), peer, c.stream); });
}
ALLFOLD_PROFILING_NAME(ncclRecv);

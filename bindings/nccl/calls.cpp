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
    fail(ncclUnhandledCudaError, "could not record config's launchCompletionEvent on the stream");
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
ncclResult_t submit(const CallArguments& given, const Call& call) {
  return groupable(given.function, [&] {
    const CommPtr comm = find(given.comm);
    const CheckedArguments checked{*comm, comm->open(), given.count, to_type(given.type),
                                   given.stream};
    if (given.config != nullptr) apply(given.config, checked.core.device(), given.stream);
    note_call(comm);
    const std::lock_guard lock(comm->call_mutex);
    call(checked);
  });
}

}  // namespace
}  // namespace allfold::nccl

using namespace allfold::nccl;

// Defines a collective and its Config form. `call` is made on the communicator, with the checked
// arguments in `c`. The rest are the parameters between `type` and `comm`.
#define ALLFOLD_COLLECTIVE(function, call, ...)                                                  \
  ncclResult_t function(const void* send, void* recv, size_t count, ncclDataType_t type,         \
                        __VA_ARGS__ __VA_OPT__(, ) ncclComm_t comm, cudaStream_t stream) {       \
    return submit({__func__, count, type, comm, stream},                                         \
                  [&](const CheckedArguments& c) { c.core.call; });                              \
  }                                                                                              \
  ALLFOLD_PROFILING_NAME(function);                                                              \
  ncclResult_t function##Config(const void* send, void* recv, size_t count, ncclDataType_t type, \
                                __VA_ARGS__ __VA_OPT__(, ) ncclComm_t comm, cudaStream_t stream, \
                                const ncclCollConfig_t* config) {                                \
    return submit({__func__, count, type, comm, stream, config},                                 \
                  [&](const CheckedArguments& c) { c.core.call; });                              \
  }                                                                                              \
  ALLFOLD_PROFILING_NAME(function##Config)

ALLFOLD_COLLECTIVE(ncclAllReduce, all_reduce(c.piece(send), c.piece(recv), c.op(op), c.stream),
                   ncclRedOp_t op);
ALLFOLD_COLLECTIVE(ncclReduce, reduce(c.piece(send), c.piece(recv), c.op(op), root, c.stream),
                   ncclRedOp_t op, int root);
ALLFOLD_COLLECTIVE(ncclReduceScatter,
                   reduce_scatter(c.pieces(send), c.piece(recv), c.op(op), c.stream),
                   ncclRedOp_t op);
ALLFOLD_COLLECTIVE(ncclAllGather, all_gather(c.piece(send), c.pieces(recv), c.stream));
ALLFOLD_COLLECTIVE(ncclGather, gather(c.piece(send), c.pieces(recv), root, c.stream), int root);
ALLFOLD_COLLECTIVE(ncclScatter, scatter(c.pieces(send), c.piece(recv), root, c.stream), int root);
ALLFOLD_COLLECTIVE(ncclBroadcast, broadcast(c.piece(send), c.piece(recv), root, c.stream),
                   int root);
ALLFOLD_COLLECTIVE(ncclAlltoAll, all_to_all(c.pieces(send), c.pieces(recv), c.stream));

ncclResult_t ncclBcast(void* in_place, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return submit({__func__, count, type, comm, stream}, [&](const CheckedArguments& c) {
    c.core.broadcast(c.piece(in_place), root, c.stream);
  });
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

// Moving data. programs/client.py has every type and operator.
#include <stdlib.h>
#include <string.h>

#include "support.h"

/// Null for the plain form of each collective.
static const ncclCollConfig_t* coll_config;

#define CALL(function, ...)                                                       \
  OK(coll_config != NULL ? function##Config(__VA_ARGS__, comm, NULL, coll_config) \
                         : function(__VA_ARGS__, comm, NULL))

static int* empty(void) { return BUFFER(poison); }

static int* input_of(int rank) {
  const int base = 10 * rank;
  return BUFFER(base, base + 1, base + 2, base + 3, base + 4, base + 5);
}

static void collectives_out_of_place(ncclComm_t comm, int rank) {
  const int* in = input_of(rank);
  int* out = empty();
  CALL(ncclAllReduce, in, out, 2, ncclInt, ncclSum);
  HOLDS(out, 30, 33, poison);
  CALL(ncclReduce, in, rank == 1 ? out : NULL, 2, ncclInt, ncclMax, 1);
  HOLDS(out, rank == 1 ? 20 : 30, rank == 1 ? 21 : 33, poison);
  CALL(ncclReduceScatter, in, out, 2, ncclInt, ncclAvg);
  HOLDS(out, 10 + 2 * rank, 11 + 2 * rank, poison);
  CALL(ncclScatter, rank == 2 ? in : NULL, out, 2, ncclInt, 2);
  HOLDS(out, 20 + 2 * rank, 21 + 2 * rank, poison);
  CALL(ncclBroadcast, rank == 1 ? in : NULL, out, 3, ncclInt, 1);
  HOLDS(out, 10, 11, 12, poison);
  CALL(ncclGather, in, rank == 2 ? out : NULL, 1, ncclInt, 2);
  if (rank == 2) HOLDS(out, 0, 10, 20, poison);
  CALL(ncclAllGather, in, out, 2, ncclInt);
  HOLDS(out, 0, 1, 10, 11, 20, 21, poison);
  CALL(ncclAlltoAll, in, out, 2, ncclInt);
  const int at = 2 * rank;
  HOLDS(out, at, at + 1, 10 + at, 11 + at, 20 + at, 21 + at, poison);
}

static void test_collectives(void) {
  on_ranks(3, collectives_out_of_place);
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.maxCTAs = 4;
  coll_config = &config;
  // Both are forced. XLA passes the first.
  config.algSelection = "^symk";
  on_ranks(3, collectives_out_of_place);
  config.algSelection = "Ring";
  on_ranks(3, collectives_out_of_place);
  coll_config = NULL;
}

static void collectives_in_place(ncclComm_t comm, int rank) {
  int* data = input_of(rank);
  CALL(ncclReduceScatter, data, data + rank, 1, ncclInt, ncclSum);
  CALL(ncclAllGather, data + rank, data, 1, ncclInt);
  HOLDS(data, 30, 33, 36, 10 * rank + 3);
  data = input_of(rank);
  CALL(ncclAlltoAll, data, data, 1, ncclInt);
  HOLDS(data, rank, 10 + rank, 20 + rank);
  CALL(ncclGather, data + rank, data, 1, ncclInt, 1);
  if (rank == 1) HOLDS(data, 0, 11, 22);
  data = input_of(rank);
  CALL(ncclScatter, data, data + rank, 1, ncclInt, 1);
  HOLDS(data + rank, 10 + rank);
  OK(ncclBcast(data, 3, ncclInt, 2, comm, NULL));
  HOLDS(data, 20, 21, 12, 10 * rank + 3);
}

static void test_in_place(void) { on_ranks(3, collectives_in_place); }

// Rank 2 moves nothing in the uneven exchange, which is how PyTorch spells all_to_all.
static void move_nothing(ncclComm_t comm, int rank) {
  CALL(ncclAllReduce, NULL, NULL, 0, ncclFloat, ncclSum);
  CALL(ncclReduce, NULL, NULL, 0, ncclFloat, ncclSum, 0);
  CALL(ncclReduceScatter, NULL, NULL, 0, ncclFloat, ncclSum);
  CALL(ncclAllGather, NULL, NULL, 0, ncclFloat);
  CALL(ncclGather, NULL, NULL, 0, ncclFloat, 1);
  CALL(ncclScatter, NULL, NULL, 0, ncclFloat, 1);
  CALL(ncclBroadcast, NULL, NULL, 0, ncclFloat, 2);
  CALL(ncclAlltoAll, NULL, NULL, 0, ncclFloat);
  const int* in = input_of(rank);
  int* out = empty();
  OK(ncclGroupStart());
  for (int peer = 0; peer < 3; ++peer) {
    const bool moves = rank != 2 && peer != 2;
    OK(ncclSend(moves ? in + peer : NULL, moves, ncclInt, peer, comm, NULL));
    OK(ncclRecv(moves ? out + peer : NULL, moves, ncclInt, peer, comm, NULL));
  }
  OK(ncclGroupEnd());
  HOLDS(out, rank == 2 ? poison : rank, rank == 2 ? poison : 10 + rank, poison);
  CALL(ncclAllReduce, in, out, 1, ncclInt, ncclSum);
  HOLDS(out, 30);
}

static void test_count_zero(void) { on_ranks(3, move_nothing); }

static void test_only_the_outermost_end_runs_a_group(void) {
  ncclComm_t comms[2];
  make_all(comms, 2);
  const int* in = BUFFER(5, 6);
  int* out = empty();
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  OK(ncclRecv(out, 2, ncclInt, 0, comms[1], NULL));
  OK(ncclSend(in, 2, ncclInt, 1, comms[0], NULL));
  OK(ncclGroupEnd());
  HOLDS(out, poison);
  OK(ncclGroupEnd());
  HOLDS(out, 5, 6, poison);
  GIVES(ncclGroupEnd(), ncclInvalidUsage, "no group open");
  destroy_all(comms, 2);
}

static void test_a_refusal_spoils_its_group(void) {
  ncclComm_t comm;
  ncclComm_t child;
  make_all(&comm, 1);
  const int* in = BUFFER(5);
  int* out = empty();
  OK(ncclGroupStart());
  OK(ncclAllGather(in, out, 1, ncclInt, comm, NULL));
  OK(ncclCommSplit(comm, 0, 0, &child, NULL));
  GIVES(ncclSend(in, 1, ncclInt, 7, comm, NULL), ncclInvalidArgument, "peer is 7");
  GIVES(ncclGroupEnd(), ncclInvalidArgument, "peer is 7");
  HOLDS(out, poison);
  GIVES(settled(child), ncclInvalidArgument, "peer is 7");
  check_working(&comm, 1);
  destroy_all((ncclComm_t[]){comm, child}, 2);
}

static void test_a_simulated_group_runs_no_call(void) {
  ncclComm_t comms[2];
  make_all(comms, 2);
  int* data = BUFFER(5);
  ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
  estimate.estimatedTime = 7;
  // One rank alone may ask.
  OK(ncclGroupStart());
  OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comms[0], NULL));
  OK(ncclGroupSimulateEnd(&estimate));
  CHECK(estimate.estimatedTime == NCCL_UNDEF_FLOAT);
  HOLDS(data, 5);
  GIVES(ncclGroupSimulateEnd(&estimate), ncclInvalidUsage, "no group open");

  estimate.magic = 0;
  OK(ncclGroupStart());
  OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comms[1], NULL));
  GIVES(ncclGroupSimulateEnd(&estimate), ncclInvalidArgument, "NCCL_SIM_INFO_INITIALIZER");
  check_working(comms, 2);
  destroy_all(comms, 2);
}

static void test_parameters(void) {
  const char** keys;
  const char* text;
  int count;
  ncclParamHandle_t parameter;
  uint64_t bits;
  char raw[8];
  OK(ncclParamGetAllParameterKeys(&keys, &count));
  CHECK(count == 6 && strcmp(keys[0], "NCCL_DEBUG") == 0);
  for (int i = 0; i < count; ++i) OK(ncclParamBind(&parameter, keys[i]));
  GIVES(ncclParamBind(&parameter, "NCCL_NOTHING"), ncclInvalidArgument, "not a parameter");

  OK(ncclParamBind(&parameter, "NCCL_DEBUG_SUBSYS"));
  setenv("NCCL_DEBUG_SUBSYS", "init,Alloc_Host", 1);
  OK(ncclParamGetU64(parameter, &bits));
  CHECK(bits == 0x20001);
  unsetenv("NCCL_DEBUG_SUBSYS");
  OK(ncclParamGetU64(parameter, &bits));
  CHECK(bits == 0x1081);
  GIVES(ncclParamGetI8(parameter, &(int8_t){0}), ncclInvalidArgument, "another type");
  GIVES(ncclParamGetStr(parameter, &text), ncclInvalidArgument, "another type");

  OK(ncclParamBind(&parameter, "NCCL_DEBUG_FILE"));
  setenv("NCCL_DEBUG_FILE", "Log", 1);
  OK(ncclParamGetStr(parameter, &text));
  CHECK(strcmp(text, "Log") == 0);
  OK(ncclParamGetParameter("NCCL_DEBUG_FILE", &text, &count));
  CHECK(strcmp(text, "Log") == 0 && count == 3);
  OK(ncclParamGet(parameter, raw, sizeof raw, &count));
  CHECK(strcmp(raw, "Log") == 0 && count == 4);
  GIVES(ncclParamGet(parameter, raw, 3, &count), ncclInvalidArgument, "has 4 bytes");
  unsetenv("NCCL_DEBUG_FILE");
}

static void test_bad_arguments(void) {
  ncclComm_t comms[2];
  make_all(comms, 2);
  const ncclComm_t comm = comms[0];
  int* data = empty();
  const ncclResult_t bad = ncclInvalidArgument;
  GIVES(ncclBcast(data, 1, ncclInt, 0, NULL, NULL), bad, "ncclBcast: comm is null");
  GIVES(ncclBcast(data, 1, ncclInt, 0, (ncclComm_t)data, NULL), bad, "another library");
  GIVES(ncclBcast(data, 1, ncclNumTypes, 0, comm, NULL), bad, "unknown value 12");
  GIVES(ncclBcast(data, 1, ncclInt, 2, comm, NULL), bad, "root is 2");
  GIVES(ncclBcast(NULL, 1, ncclInt, 0, comm, NULL), bad, "is null");
  GIVES(ncclAllReduce(data, data, 1, ncclInt, -1, comm, NULL), bad, "op is -1");
  GIVES(ncclAllGather(data + 1, data, 2, ncclInt, comm, NULL), bad, "overlaps");
  GIVES(ncclAlltoAll(data, data, SIZE_MAX / 2 + 2, ncclChar, comm, NULL), bad, "more than memory");
  GIVES(ncclCommCount(comm, NULL), bad, "size is null");
  GIVES(ncclGetVersion(NULL), bad, "version is null");
  GIVES(ncclMemFree(comms), bad, "not from allocate");

  ncclCollConfig_t config;
  memset(&config, 0, sizeof config);
  GIVES(ncclAlltoAllConfig(data, data, 1, ncclInt, comm, NULL, &config), bad, "not initialized");
  check_working(comms, 2);
  destroy_all(comms, 2);
}

static void test_premul_sum(void) {
  ncclComm_t comms[2];
  ncclRedOp_t ops[2];
  make_all(comms, 2);
  int on_host = 3;
  int* on_device = BUFFER(0);
  OK(ncclRedOpCreatePreMulSum(&ops[0], &on_host, ncclInt, ncclScalarHostImmediate, comms[0]));
  OK(ncclRedOpCreatePreMulSum(&ops[1], on_device, ncclInt, ncclScalarDevice, comms[1]));
  // Only the one on the device is read after this.
  on_host = 0;
  const int* later = BUFFER(-5);
  OK(ncclGroupStart());
  OK(ncclSend(later, 1, ncclInt, 1, comms[0], NULL));
  OK(ncclRecv(on_device, 1, ncclInt, 0, comms[1], NULL));
  OK(ncclGroupEnd());

  int* data[] = {BUFFER(100), BUFFER(7)};
  const ncclResult_t bad = ncclInvalidArgument;
  GIVES(ncclAllReduce(*data, *data, 1, ncclInt, ops[1], *comms, NULL), bad, "of this communicator");
  GIVES(ncclAllReduce(*data, *data, 1, ncclFloat, *ops, *comms, NULL), bad, "made for int32");
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; ++rank) {
    OK(ncclAllReduce(data[rank], data[rank], 1, ncclInt, ops[rank], comms[rank], NULL));
    OK(ncclRedOpDestroy(ops[rank], comms[rank]));
  }
  OK(ncclGroupEnd());
  HOLDS(data[1], 265);
  GIVES(ncclRedOpDestroy(ops[0], comms[0]), bad, "not a pre-multiplied sum");
  GIVES(ncclRedOpDestroy(ncclSum, comms[0]), bad, "op is 0");
  destroy_all(comms, 2);
}

static void test_registration(void) {
  ncclComm_t comm;
  int* data = empty();
  void* handles[2];
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&comm, 1, new_id(), 0));
  OK(ncclCommRegister(comm, data, 64, &handles[0]));
  OK(ncclGroupEnd());
  OK(ncclCommRegister(comm, data, 64, &handles[1]));
  CHECK(handles[0] != NULL && handles[1] != handles[0]);
  OK(ncclCommDeregister(comm, handles[0]));
  OK(ncclCommDeregister(comm, NULL));
  GIVES(ncclCommDeregister(comm, handles[0]), ncclInvalidUsage, "not a registration");
  GIVES(ncclCommRegister(comm, NULL, 64, &handles[0]), ncclInvalidArgument, "buffer is null");

  ncclWindow_t window = (ncclWindow_t)data;
  OK(ncclCommWindowRegister(comm, data, 64, &window, NCCL_WIN_COLL_SYMMETRIC));
  CHECK(window == NULL);
  OK(ncclWinGetUserPtr(comm, window, &handles[1]));
  CHECK(handles[1] == NULL);
  OK(ncclCommWindowDeregister(comm, window));
  OK(ncclCommDestroy(comm));
}

static void test_graphs_and_events(void) {
  ncclComm_t comms[2];
  make_all(comms, 2);
  int* data[] = {BUFFER(1), BUFFER(2)};
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  if (!on_gpu) {
    config.launchCompletionEvent = (cudaEvent_t)&config;
    GIVES(ncclAlltoAllConfig(*data, *data, 1, ncclInt, *comms, NULL, &config), ncclInvalidArgument,
          "comm is on the cpu");
  }
#ifdef WITH_CUDA
  if (on_gpu) {
    cudaStream_t stream;
    cudaStream_t follower;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    enum cudaStreamCaptureStatus status;
    CHECK(!cudaStreamCreate(&stream) && !cudaStreamCreate(&follower));
    CHECK(!cudaEventCreateWithFlags(&config.launchCompletionEvent, cudaEventDisableTiming));
    CHECK(!cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(ncclGroupStart());
    for (int i = 0; i < 2; ++i)
      OK(ncclAllReduceConfig(data[i], data[i], 1, ncclInt, ncclSum, comms[i], stream, &config));
    OK(ncclGroupEnd());
    // Only an event that was recorded on the stream draws another one into its capture.
    CHECK(!cudaStreamWaitEvent(follower, config.launchCompletionEvent, 0));
    CHECK(!cudaStreamIsCapturing(follower, &status) && status == cudaStreamCaptureStatusActive);
    CHECK(!cudaEventRecord(config.launchCompletionEvent, follower));
    CHECK(!cudaStreamWaitEvent(stream, config.launchCompletionEvent, 0));
    CHECK(!cudaStreamEndCapture(stream, &graph) && !cudaGraphInstantiate(&replay, graph, 0));
    for (int i = 0; i < 3; ++i) CHECK(!cudaGraphLaunch(replay, stream));
    HOLDS(data[1], 12, poison);
  }
#endif
  destroy_all(comms, 2);
}

const Test call_tests[] = {
    {"collectives", test_collectives},
    {"in_place", test_in_place},
    {"count_zero", test_count_zero},
    {"only_the_outermost_end_runs_a_group", test_only_the_outermost_end_runs_a_group},
    {"a_refusal_spoils_its_group", test_a_refusal_spoils_its_group},
    {"a_simulated_group_runs_no_call", test_a_simulated_group_runs_no_call},
    {"parameters", test_parameters},
    {"bad_arguments", test_bad_arguments},
    {"premul_sum", test_premul_sum},
    {"registration", test_registration},
    {"graphs_and_events", test_graphs_and_events},
    {NULL, NULL},
};

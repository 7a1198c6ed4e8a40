// Making and ending communicators.
#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

static void test_each_way_of_joining(void) {
  ncclComm_t comms[3];
  ncclUniqueId ids[] = {new_id(), new_id()};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&comms[0], 3, ids[0], 0));
  OK(ncclCommInitRankConfig(&comms[1], 3, ids[0], 1, &config));
  OK(ncclCommInitRankScalable(&comms[2], 3, 2, 2, ids, NULL));
  GIVES(ncclCommCount(comms[0], &(int){0}), ncclInvalidArgument, "still in progress");
  OK(ncclGroupEnd());
  check_working(comms, 3);
  destroy_all(comms, 3);

  OK(ncclGroupStart());
  make_all(comms, 2);
  OK(ncclGroupEnd());
  check_working(comms, 2);
  destroy_all(comms, 2);
}

// The sizes of 2.14, 2.28, 2.30, 2.32 and a later one. AddressSanitizer watches their ends.
static void test_configs_of_other_versions(void) {
  const size_t sizes[] = {24, 80, 96, 120, 400};
  CHECK(sizeof(ncclConfig_t) == 120);
  for (int i = 0; i < 5; ++i) {
    ncclConfig_t whole = non_blocking();
    whole.size = sizes[i];
    void* config = memset(malloc(sizes[i]), 0x5A, sizes[i]);
    memcpy(config, &whole, sizes[i] < sizeof whole ? sizes[i] : sizeof whole);
    ncclComm_t comm;
    GIVES(ncclCommInitRankConfig(&comm, 1, new_id(), 0, config), ncclInProgress, "");
    free(config);
    check_working(&comm, 1);
    OK(ncclCommDestroy(comm));
  }
}

static void test_bad_set_ups(void) {
  ncclComm_t comm = (ncclComm_t)&comm;
  const ncclResult_t bad = ncclInvalidArgument;
  GIVES(ncclCommInitRank(&comm, 2, new_id(), 2), bad, "rank is 2");
  CHECK(comm == NULL);
  GIVES(ncclCommInitRank(&comm, 1, (ncclUniqueId){"NVIDIA's"}, 0), bad, "Allfold did not make it");
  CHECK(comm == NULL);
  GIVES(ncclCommInitRank(NULL, 1, new_id(), 0), bad, "comm is null");
  GIVES(ncclCommInitRankScalable(&comm, 1, 0, 1, NULL, NULL), bad, "ids is null");
  GIVES(ncclCommInitAll(&comm, -1, NULL), bad, "size is -1");
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 2;
  GIVES(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), bad, "blocking is 2");
  config.magic = 0;
  GIVES(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), bad, "NCCL_CONFIG_INITIALIZER");

  ncclComm_t twins[2];
  const ncclUniqueId id = new_id();
  OK(ncclGroupStart());
  for (int i = 0; i < 2; ++i) OK(ncclCommInitRank(&twins[i], 2, id, 1));
  GIVES(ncclGroupEnd(), ncclInvalidUsage, "two callers claim to be rank 1");
  GIVES(ncclBcast(NULL, 0, ncclInt, 0, twins[0], NULL), ncclInvalidUsage, "two callers");
  destroy_all(twins, 2);
}

// One thread and no group: any call that waited for the other rank would wait for ever.
static void test_non_blocking(void) {
  ncclComm_t comms[2];
  ncclComm_t children[2];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  const ncclUniqueId id = new_id();
  ncclResult_t state;
  GIVES(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config), ncclInProgress, "");
  OK(ncclCommGetAsyncError(comms[0], &state));
  CHECK(state == ncclInProgress);
  GIVES(ncclBcast(NULL, 0, ncclInt, 0, comms[0], NULL), ncclInvalidArgument, "still in progress");
  GIVES(ncclCommInitRank(&comms[1], 2, id, 1), ncclInProgress, "");
  check_working(comms, 2);
  unsetenv("NCCL_COMM_BLOCKING");

  GIVES(ncclCommSplit(comms[0], 0, 1, &children[1], NULL), ncclInProgress, "");
  OK(ncclCommGetAsyncError(comms[0], &state));
  CHECK(state == ncclInProgress);
  GIVES(ncclCommSplit(comms[1], 0, 0, &children[0], NULL), ncclInProgress, "");
  check_working(children, 2);
  check_working(comms, 2);

  GIVES(ncclCommFinalize(children[0]), on_gpu ? ncclInProgress : ncclSuccess, "");
  OK(settled(children[0]));
  destroy_all(children, 2);
  destroy_all(comms, 2);
}

static void test_split(void) {
  ncclComm_t comms[4];
  ncclComm_t children[4];
  make_all(comms, 4);
  const int colors[] = {5, NCCL_SPLIT_NOCOLOR, 5, 0};
  OK(ncclGroupStart());
  for (int i = 0; i < 4; ++i) OK(ncclCommSplit(comms[i], colors[i], -i, &children[i], NULL));
  OK(ncclGroupEnd());
  GIVES(ncclCommSplit(comms[1], -2, 0, &children[1], NULL), ncclInvalidArgument, "color is -2");
  destroy_all(comms, 4);
  CHECK(children[1] == NULL);
  check_working((ncclComm_t[]){children[2], children[0]}, 2);
  check_working(&children[3], 1);
  destroy_all(children, 4);
}

static void test_shrink_leaves_the_parent_working(void) {
  ncclComm_t comms[3];
  ncclComm_t children[2];
  make_all(comms, 3);
  int dropped = 1;
  GIVES(ncclCommShrink(comms[1], &dropped, 1, children, NULL, 0), ncclInvalidArgument,
        "the caller");
  GIVES(ncclCommShrink(comms[0], &dropped, 1, children, NULL, 2), ncclInvalidArgument,
        "flags is 2");
  OK(ncclGroupStart());
  for (int i = 0; i < 2; ++i)
    OK(ncclCommShrink(comms[2 * i], &dropped, 1, &children[i], NULL, NCCL_SHRINK_DEFAULT));
  OK(ncclGroupEnd());
  check_working(children, 2);
  check_working(comms, 3);
  destroy_all(children, 2);
  destroy_all(comms, 3);
}

/// Grows 2 ranks to 3. Only rank 1 has the id, and only if `with_id`.
static ncclResult_t grow(const ncclComm_t* comms, bool with_id, ncclComm_t* grown) {
  ncclUniqueId id;
  OK(ncclCommGetUniqueId(comms[1], &id));
  OK(ncclGroupStart());
  OK(ncclCommGrow(comms[0], 3, NULL, -1, &grown[0], NULL));
  OK(ncclCommGrow(comms[1], 3, with_id ? &id : NULL, -1, &grown[1], NULL));
  OK(ncclCommGrow(NULL, 3, &id, 2, &grown[2], NULL));
  return ncclGroupEnd();
}

static void test_grow(void) {
  ncclComm_t comms[2];
  ncclComm_t grown[3];
  make_all(comms, 2);
  GIVES(ncclCommGrow(comms[0], 2, NULL, -1, grown, NULL), ncclInvalidArgument,
        "has 2 ranks already");
  GIVES(ncclCommGrow(NULL, 3, NULL, 2, grown, NULL), ncclInvalidArgument, "id is null");
  GIVES(grow(comms, false, grown), ncclInvalidArgument, "one must pass it");
  destroy_all(grown, 3);
  for (int revoked = 0; revoked < 2; ++revoked) {
    for (int rank = 0; revoked && rank < 2; ++rank) OK(ncclCommRevoke(comms[rank], 0));
    OK(grow(comms, true, grown));
    check_working(grown, 3);
    destroy_all(grown, 3);
  }
  destroy_all(comms, 2);
}

static void test_endings_in_a_group_follow_its_calls(void) {
  ncclComm_t comms[2];
  make_all(comms, 2);
  int* data[] = {BUFFER(1), BUFFER(2)};
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; ++rank) {
    OK(ncclAllReduce(data[rank], data[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
    OK(rank == 0 ? ncclCommFinalize(comms[rank]) : ncclCommDestroy(comms[rank]));
  }
  OK(ncclGroupEnd());
  HOLDS(data[1], 3);
  OK(settled(comms[0]));
  GIVES(ncclBcast(NULL, 0, ncclInt, 0, comms[0], NULL), ncclInvalidUsage, "has been finalized");
  GIVES(ncclCommFinalize(comms[0]), ncclInvalidArgument, "already been finalized");
  OK(ncclCommDestroy(comms[0]));
  GIVES(ncclCommAbort(comms[0]), ncclInvalidArgument, "has been destroyed");
  CHECK(!ncclCommFinalize(NULL) && !ncclCommRevoke(NULL, 0) && !ncclCommAbort(NULL));
}

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which) {
  uint64_t value = UINT64_MAX;
  OK(ncclCommMemStats(comm, which, &value));
  return value;
}

static void suspend_and_resume(ncclComm_t comm, int rank) {
  int* data = BUFFER(rank + 1);
  const uint64_t bytes = statistic(comm, ncclStatGpuMemSuspend);
  CHECK((bytes > 0) == on_gpu && bytes == statistic(comm, ncclStatGpuMemTotal));
  CHECK(statistic(comm, ncclStatGpuMemPersist) == 0);
  GIVES(ncclCommMemStats(comm, 4, &(uint64_t){0}), ncclInvalidArgument, "unknown value 4");
  OK(ncclCommSuspend(comm, 0));
  GIVES(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
  OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
  CHECK(statistic(comm, ncclStatGpuMemSuspended) == 1);
  GIVES(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "already suspended");
  GIVES(ncclBcast(data, 1, ncclInt, 0, comm, NULL), ncclInvalidUsage, "is suspended");
  OK(settled(comm));
  OK(ncclCommResume(comm));
  CHECK(statistic(comm, ncclStatGpuMemSuspended) == 0);
  OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, comm, NULL));
  HOLDS(data, 3);
  // It may be destroyed like this.
  OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
}

static void test_suspend(void) { on_ranks(2, suspend_and_resume); }

static void test_one_thread_suspends_every_rank(void) {
  ncclComm_t comms[2];
  make_all(comms, 2);
  OK(ncclGroupStart());
  for (int i = 0; i < 2; ++i) OK(ncclCommSuspend(comms[i], NCCL_SUSPEND_MEM));
  OK(ncclGroupEnd());
  CHECK(statistic(comms[1], ncclStatGpuMemSuspended) == 1);
  OK(ncclGroupStart());
  for (int i = 0; i < 2; ++i) OK(ncclCommResume(comms[i]));
  OK(ncclGroupEnd());
  check_working(comms, 2);
  destroy_all(comms, 2);

  ncclConfig_t config = non_blocking();
  const ncclUniqueId id = new_id();
  for (int i = 0; i < 2; ++i)
    GIVES(ncclCommInitRankConfig(&comms[i], 2, id, i, &config), ncclInProgress, "");
  check_working(comms, 2);
  for (int i = 0; i < 2; ++i)
    GIVES(ncclCommSuspend(comms[i], NCCL_SUSPEND_MEM), ncclInProgress, "");
  for (int i = 0; i < 2; ++i) {
    OK(settled(comms[i]));
    GIVES(ncclCommResume(comms[i]), ncclInProgress, "");
  }
  check_working(comms, 2);
  destroy_all(comms, 2);
}

static int count_descriptors(void) {
  DIR* folder = opendir("/proc/self/fd");
  int count = 0;
  while (readdir(folder) != NULL) ++count;
  closedir(folder);
  return count;
}

static void test_rounds_leave_nothing(void) {
  int before = 0;
  for (int round = 0; round < (on_gpu ? 4 : 40); ++round) {
    ncclComm_t comms[4];
    make_all(comms, 2);
    OK(ncclGroupStart());
    for (int i = 0; i < 2; ++i) OK(ncclCommSplit(comms[i], 0, 0, &comms[2 + i], NULL));
    OK(ncclGroupEnd());
    check_working(&comms[2], 2);
    for (int i = 0; i < 4; ++i) OK(round % 2 ? ncclCommAbort(comms[i]) : ncclCommDestroy(comms[i]));
    if (round == 0) before = count_descriptors();
  }
  // An abort may leave the freeing to a thread.
  for (int tries = 0; count_descriptors() > before; ++tries, nap(10)) CHECK(tries < 6000);
}

const Test set_up_tests[] = {
    {"each_way_of_joining", test_each_way_of_joining},
    {"configs_of_other_versions", test_configs_of_other_versions},
    {"bad_set_ups", test_bad_set_ups},
    {"non_blocking", test_non_blocking},
    {"split", test_split},
    {"shrink_leaves_the_parent_working", test_shrink_leaves_the_parent_working},
    {"grow", test_grow},
    {"endings_in_a_group_follow_its_calls", test_endings_in_a_group_follow_its_calls},
    {"suspend", test_suspend},
    {"one_thread_suspends_every_rank", test_one_thread_suspends_every_rank},
    {"rounds_leave_nothing", test_rounds_leave_nothing},
    {NULL, NULL},
};

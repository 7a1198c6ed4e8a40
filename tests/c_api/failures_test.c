// Disagreement, lateness, aborting and revoking. programs/client.py has the deaths.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

static const char* const both_sides =
    "call 1: rank 0 passed all_reduce(4 × int32, sum), rank 1 passed all_reduce(3 × int32, sum)";

static void disagree(ncclComm_t comm, int rank) {
  int* data = BUFFER(0);
  GIVES(outcome(ncclAllReduce(data, data, 4 - rank, ncclInt, ncclSum, comm, NULL), comm),
        ncclInvalidUsage, both_sides);
  GIVES(ncclBcast(data, 1, ncclInt, 0, comm, NULL), ncclInvalidUsage, both_sides);
  GIVES(ncclCommFinalize(comm), ncclInvalidUsage, both_sides);
  GIVES(ncclGetVersion(NULL), ncclInvalidArgument, "version is null");
  CHECK(strncmp(ncclGetLastError(comm), both_sides, strlen(both_sides)) == 0);
}

static void test_disagreement(void) { on_ranks(2, disagree); }

static void* read_latest_message(void* unused) {
  CHECK(strcmp(ncclGetLastError(NULL), "ncclGetUniqueId: id is null") == 0);
  return unused;
}

static void test_another_thread_gets_the_message(void) {
  GIVES(ncclGetUniqueId(NULL), ncclInvalidArgument, "id is null");
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, read_latest_message, NULL) == 0);
  pthread_join(thread, NULL);
}

static void test_lateness(void) {
  ncclComm_t comms[2];
  ncclConfig_t config = non_blocking();
  setenv("ALLFOLD_TIMEOUT", on_gpu ? "2" : "0.5", 1);
  ncclComm_t lonely;
  GIVES(ncclCommInitRankConfig(&lonely, 2, new_id(), 0, &config), ncclInProgress, "");
  make_all(comms, 2);
  GIVES(ncclRecv(BUFFER(0), 1, ncclInt, 1, comms[0], NULL), ncclTimeout, "rank 1 did not arrive");
  GIVES(settled(lonely), ncclTimeout, "rank 1 did not arrive at set-up");
  setenv("ALLFOLD_TIMEOUT", "60", 1);
  OK(ncclCommAbort(lonely));
  destroy_all(comms, 2);
}

static void test_aborting_set_up(void) {
  ncclComm_t comms[2];
  ncclConfig_t config = non_blocking();
  const ncclUniqueId id = new_id();
  // At once, and once it waits. Had it gone on, the id's next users would meet a second rank 0.
  for (int wait = 0; wait <= 30; wait += 30) {
    GIVES(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config), ncclInProgress, "");
    nap(wait);
    OK(ncclCommAbort(comms[0]));
  }
  for (int rank = 0; rank < 2; ++rank)
    GIVES(ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config), ncclInProgress, "");
  check_working(comms, 2);

  ncclComm_t child;
  GIVES(ncclCommShrink(comms[0], NULL, 0, &child, NULL, 0), ncclInProgress, "");
  OK(ncclCommAbort(comms[0]));
  CHECK(settled(child) != ncclSuccess);
  destroy_all((ncclComm_t[]){comms[1], child}, 2);
}

typedef struct {
  ncclComm_t comm;
  int* data;
  ncclResult_t result;
  pthread_t thread;
} Stuck;

static void* wait_for_nobody(void* argument) {
  Stuck* stuck = argument;
  stuck->result = ncclAllReduce(stuck->data, stuck->data, 1, ncclInt, ncclSum, stuck->comm, NULL);
  return NULL;
}

static void get_stuck(Stuck* stuck, ncclComm_t comm) {
  *stuck = (Stuck){.comm = comm, .data = BUFFER(0)};
  CHECK(pthread_create(&stuck->thread, NULL, wait_for_nobody, stuck) == 0);
  nap(30);
}

/// Which failure it is depends on whether the thread had got as far as the call.
static void check_released(Stuck* stuck) {
  pthread_join(stuck->thread, NULL);
  CHECK(stuck->result != ncclSuccess && stuck->result != ncclTimeout);
}

// As PyTorch's watchdog does it: it polls, deregisters, and aborts inside a group.
static void test_a_watchdog_aborts_two_stuck_calls(void) {
  for (int first = 0; first < 2; ++first) {
    ncclComm_t comms[2][2];
    void* handles[2];
    Stuck stuck[2];
    for (int i = 0; i < 2; ++i) {
      make_all(comms[i], 2);
      OK(ncclCommRegister(comms[i][0], BUFFER(0), 4, &handles[i]));
      get_stuck(&stuck[i], comms[i][0]);
    }
    OK(ncclGroupStart());
    for (int i = first, done = 0; done < 2; i = 1 - i, ++done) {
      OK(settled(comms[i][0]));
      OK(ncclCommDeregister(comms[i][0], handles[i]));
      OK(ncclCommAbort(comms[i][0]));
      check_released(&stuck[i]);
      OK(settled(comms[i][1]));
    }
    OK(ncclGroupEnd());
    for (int i = 0; i < 2; ++i) {
      GIVES(ncclRecv(BUFFER(0), 1, ncclFloat, 0, comms[i][1], NULL), ncclRemoteError,
            "rank 0 aborted");
      OK(ncclCommDestroy(comms[i][1]));
    }
  }
}

static void test_revoke_then_split(void) {
  ncclComm_t comms[2];
  ncclComm_t children[2];
  Stuck stuck;
  make_all(comms, 2);
  get_stuck(&stuck, comms[0]);
  GIVES(ncclCommRevoke(comms[0], 1), ncclInvalidArgument, "flags is 1");
  for (int rank = 0; rank < 2; ++rank) {
    OK(ncclCommRevoke(comms[rank], NCCL_REVOKE_DEFAULT));
    OK(settled(comms[rank]));
  }
  check_released(&stuck);
  GIVES(ncclBcast(NULL, 0, ncclInt, 0, comms[1], NULL), ncclInvalidUsage, "has been revoked");
  GIVES(ncclCommFinalize(comms[1]), ncclInvalidArgument, "already been revoked");
  OK(ncclGroupStart());
  for (int i = 0; i < 2; ++i) OK(ncclCommSplit(comms[i], 0, -i, &children[1 - i], NULL));
  OK(ncclGroupEnd());
  check_working(children, 2);
  destroy_all(comms, 2);
  destroy_all(children, 2);
}

static void test_shrink_with_abort(void) {
  ncclComm_t comms[3];
  ncclComm_t children[2];
  Stuck stuck;
  make_all(comms, 3);
  get_stuck(&stuck, comms[0]);
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; ++rank)
    OK(ncclCommShrink(comms[rank], &(int){2}, 1, &children[rank], NULL, NCCL_SHRINK_ABORT));
  check_released(&stuck);
  OK(ncclGroupEnd());
  check_working(children, 2);
  // PyTorch polls the parent after a shrink, and finalizes it.
  OK(settled(comms[1]));
  OK(ncclCommFinalize(comms[1]));
  GIVES(ncclBcast(NULL, 0, ncclInt, 0, comms[0], NULL), ncclRemoteError, "rank 0 aborted");
  destroy_all(comms, 3);
  destroy_all(children, 2);
}

const Test failure_tests[] = {
    {"disagreement", test_disagreement},
    {"another_thread_gets_the_message", test_another_thread_gets_the_message},
    {"lateness", test_lateness},
    {"aborting_set_up", test_aborting_set_up},
    {"a_watchdog_aborts_two_stuck_calls", test_a_watchdog_aborts_two_stuck_calls},
    {"revoke_then_split", test_revoke_then_split},
    {"shrink_with_abort", test_shrink_with_abort},
    {NULL, NULL},
};

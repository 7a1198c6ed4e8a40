// Numbers beyond their limits are refused before any array is read or written by them.
#include <limits.h>
#include <stdint.h>

#include "support.h"

static void test_counts_of_ranks(void) {
  const ncclResult_t bad = ncclInvalidArgument;
  ncclComm_t comm = NULL;
  ncclUniqueId id = new_id();
  ncclConfig_t config = non_blocking();
  GIVES(ncclCommInitAll(&comm, INT_MAX, NULL), bad, "from 0 to 4096");
  GIVES(ncclCommInitRankConfig(&comm, 4097, id, 0, &config), bad, "from 1 to 4096");
  GIVES(ncclCommInitRankScalable(&comm, 1, 0, INT_MAX, &id, NULL), bad, "id_count");

  ncclComm_t comms[2];
  make_all(comms, 2);
  GIVES(ncclCommShrink(comms[0], &(int){1}, INT_MAX, &comm, NULL, 0), bad, "from 0 to 2");
  GIVES(ncclCommGrow(comms[0], INT_MAX, &id, -1, &comm, NULL), bad, "from 3 to 4096");
  check_working(comms, 2);
  destroy_all(comms, 2);
}

static void test_counts_of_elements(void) {
  ncclComm_t comms[2];
  make_all(comms, 2);
  int* data = BUFFER(1);
  const size_t counts[] = {(size_t)1 << 40, (size_t)1 << 55, (size_t)1 << 62, SIZE_MAX};
  for (size_t i = 0; i < sizeof counts / sizeof *counts; ++i) {
    GIVES(ncclAllReduce(data, data, counts[i], ncclInt, ncclSum, comms[0], NULL),
          ncclInvalidArgument, "send");
  }
  void* memory = NULL;
  GIVES(ncclMemAlloc(&memory, SIZE_MAX), ncclSystemError, "the limit is 128 TiB");
  check_working(comms, 2);
  destroy_all(comms, 2);
}

const Test limit_tests[] = {
    {"counts_of_ranks", test_counts_of_ranks},
    {"counts_of_elements", test_counts_of_elements},
    {NULL, NULL},
};

// Averages a vector in host memory over the ranks of a job. With Allfold installed under PREFIX:
//
//   cmake -S examples/c -B build/average -DCMAKE_PREFIX_PATH=PREFIX
//   cmake --build build/average
//   ALLFOLD_DEVICE=cpu allfold run -n 4 build/average/average
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { count = 1000 };

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  exit(1);
}

/// The unique id can be shared by any means. `allfold run` passes one in hexadecimal.
static ncclComm_t join(void) {
  const char* hex = getenv("ALLFOLD_ID");
  ncclComm_t comm;
  if (hex == NULL) {
    check(ncclCommInitAll(&comm, 1, NULL));
    return comm;
  }
  ncclUniqueId id;
  for (int i = 0; i < NCCL_UNIQUE_ID_BYTES; ++i)
    sscanf(hex + 2 * i, "%2hhx", (unsigned char*)&id.internal[i]);
  check(ncclCommInitRank(&comm, atoi(getenv("ALLFOLD_SIZE")), id, atoi(getenv("ALLFOLD_RANK"))));
  return comm;
}

int main(void) {
  ncclComm_t comm = join();
  int rank, size;
  check(ncclCommUserRank(comm, &rank));
  check(ncclCommCount(comm, &size));

  float gradients[count];
  for (int i = 0; i < count; ++i) gradients[i] = (float)rank;
  check(ncclAllReduce(gradients, gradients, count, ncclFloat, ncclAvg, comm, NULL));
  printf("rank %d of %d: the average is %g\n", rank, size, gradients[count - 1]);
  check(ncclCommDestroy(comm));
}

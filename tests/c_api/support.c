#include "support.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

bool on_gpu;

static int* buffers[512];
static atomic_int buffer_count;

void check(bool holds, const char* text, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: not true: %s\n", file, line, text);
  _Exit(1);
}

void gives(ncclResult_t actual, ncclResult_t expected, const char* words, const char* text,
           const char* file, int line) {
  if (actual == expected && strstr(ncclGetLastError(NULL), words) != NULL) return;
  fprintf(stderr, "%s:%d: %s\n  gave %d, \"%s\"\n  expected %d, \"%s\"\n", file, line, text, actual,
          ncclGetLastError(NULL), expected, words);
  _Exit(1);
}

static void wait_for_device(void) {
#ifdef WITH_CUDA
  if (on_gpu) CHECK(cudaStreamSynchronize(NULL) == cudaSuccess);
#endif
}

static void copy(void* to, const void* from, size_t bytes) {
#ifdef WITH_CUDA
  if (on_gpu) CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDefault) == cudaSuccess);
#endif
  if (!on_gpu) memcpy(to, from, bytes);
  wait_for_device();
}

int* make_buffer(const int* values, size_t count) {
  int all[buffer_elements];
  for (size_t i = 0; i < buffer_elements; ++i) all[i] = i < count ? values[i] : poison;
  void* buffer = NULL;
  OK(ncclMemAlloc(&buffer, sizeof all));
  copy(buffer, all, sizeof all);
  const size_t index = atomic_fetch_add(&buffer_count, 1);
  CHECK(index < sizeof buffers / sizeof *buffers);
  return buffers[index] = buffer;
}

void free_buffers(void) {
  while (buffer_count > 0) OK(ncclMemFree(buffers[--buffer_count]));
}

bool holds(const int* buffer, const int* values, size_t count) {
  int found[buffer_elements];
  copy(found, buffer, count * sizeof(int));
  return memcmp(found, values, count * sizeof(int)) == 0;
}

ncclResult_t settled(ncclComm_t comm) {
  for (;; nap(1)) {
    ncclResult_t state = ncclInProgress;
    OK(ncclCommGetAsyncError(comm, &state));
    if (state != ncclInProgress) return state;
  }
}

ncclResult_t outcome(ncclResult_t result, ncclComm_t comm) {
  if (result != ncclSuccess) return result;
#ifdef WITH_CUDA
  // A call that fails holds its stream.
  while (on_gpu && cudaStreamQuery(NULL) == cudaErrorNotReady && settled(comm) == ncclSuccess)
    nap(1);
#endif
  return settled(comm);
}

void make_all(ncclComm_t* comms, int size) {
  OK(ncclCommInitAll(comms, size, (int[most_ranks]){0}));
}

void destroy_all(const ncclComm_t* comms, int size) {
  for (int rank = 0; rank < size; ++rank) OK(ncclCommDestroy(comms[rank]));
}

typedef struct {
  void (*body)(ncclComm_t comm, int rank);
  ncclComm_t comm;
  int rank;
} Rank;

static void* run_rank(void* argument) {
  const Rank* rank = argument;
  rank->body(rank->comm, rank->rank);
  return NULL;
}

void on_ranks(int size, void (*body)(ncclComm_t comm, int rank)) {
  ncclComm_t comms[most_ranks];
  Rank ranks[most_ranks];
  pthread_t threads[most_ranks];
  make_all(comms, size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = (Rank){body, comms[rank], rank};
    CHECK(pthread_create(&threads[rank], NULL, run_rank, &ranks[rank]) == 0);
  }
  for (int rank = 0; rank < size; ++rank) pthread_join(threads[rank], NULL);
  destroy_all(comms, size);
}

void check_working(const ncclComm_t* comms, int size) {
  int* values[most_ranks];
  for (int rank = 0; rank < size; ++rank) {
    int found[3];
    OK(settled(comms[rank]));
    OK(ncclCommCount(comms[rank], &found[0]));
    OK(ncclCommUserRank(comms[rank], &found[1]));
    OK(ncclCommCuDevice(comms[rank], &found[2]));
    CHECK(found[0] == size && found[1] == rank && found[2] == (on_gpu ? 0 : -1));
    values[rank] = BUFFER(1 << rank);
  }
  OK(ncclGroupStart());
  for (int rank = 0; rank < size; ++rank)
    OK(ncclAllReduce(values[rank], values[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
  OK(ncclGroupEnd());
  for (int rank = 0; rank < size; ++rank) HOLDS(values[rank], (1 << size) - 1, poison);
}

ncclConfig_t non_blocking(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

ncclUniqueId new_id(void) {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  return id;
}

void nap(int milliseconds) { nanosleep(&(struct timespec){0, milliseconds * 1000000L}, NULL); }

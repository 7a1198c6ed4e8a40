// Usage: nccl_test cpu|cuda [NAME]
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

enum { skipped = 77 };

static ncclComm_t left_for_exit[2];

static bool has_gpu(void) {
  int count = 0;
#ifdef WITH_CUDA
  cudaGetDeviceCount(&count);
#endif
  return count > 0;
}

// By now the main thread's thread-local objects have been destroyed.
static void use_while_exiting(void) {
  check_working(left_for_exit, 2);
  OK(ncclGroupStart());
  destroy_all(left_for_exit, 2);
  OK(ncclGroupEnd());
  GIVES(ncclCommDestroy(left_for_exit[0]), ncclInvalidArgument, "has been destroyed");
  free_buffers();
}

int main(int argc, char** argv) {
  CHECK(argc >= 2);
  on_gpu = strcmp(argv[1], "cuda") == 0;
  if (on_gpu && !has_gpu()) return skipped;
  setenv("ALLFOLD_DEVICE", on_gpu ? "" : "cpu", 1);
  setenv("ALLFOLD_TIMEOUT", "60", 1);
  const Test* const suites[] = {call_tests, set_up_tests, failure_tests, limit_tests};
  for (size_t i = 0; i < sizeof suites / sizeof *suites; ++i) {
    for (const Test* test = suites[i]; test->name != NULL; ++test) {
      if (argc > 2 && strcmp(argv[2], test->name) != 0) continue;
      fprintf(stderr, "%s\n", test->name);
      test->run();
      free_buffers();
    }
  }
  make_all(left_for_exit, 2);
  check_working(left_for_exit, 2);
  return atexit(use_while_exiting);
}

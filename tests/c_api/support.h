// Checks, ranks as threads, and buffers on the device under test.
#pragma once

#include <nccl.h>
#include <stdbool.h>

/// Each of these ends the program if it does not hold.
#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
/// `call` gives `result`, and the latest message has `words`.
#define GIVES(call, result, words) gives(call, result, words, #call, __FILE__, __LINE__)
#define OK(call) GIVES(call, ncclSuccess, "")
/// The first elements of a buffer.
#define HOLDS(buffer, ...) \
  CHECK(holds(buffer, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__}) / sizeof(int)))
/// A new buffer that starts with these elements.
#define BUFFER(...) make_buffer((int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__}) / sizeof(int))

void check(bool holds, const char* text, const char* file, int line);
void gives(ncclResult_t actual, ncclResult_t expected, const char* words, const char* text,
           const char* file, int line);

typedef struct {
  const char* name;
  void (*run)(void);
} Test;

/// Each ends with an empty entry.
extern const Test call_tests[];
extern const Test set_up_tests[];
extern const Test failure_tests[];
extern const Test limit_tests[];

extern bool on_gpu;

/// What fills a buffer after its first elements.
enum { poison = -77, buffer_elements = 16, most_ranks = 4 };

/// It lasts until `free_buffers`.
int* make_buffer(const int* values, size_t count);
void free_buffers(void);
bool holds(const int* buffer, const int* values, size_t count);

/// The communicator's state once it is no longer in progress.
ncclResult_t settled(ncclComm_t comm);
/// A call's result, or if that is success, the communicator's state once the device has finished.
ncclResult_t outcome(ncclResult_t result, ncclComm_t comm);

void make_all(ncclComm_t* comms, int size);
void destroy_all(const ncclComm_t* comms, int size);
/// Runs `body` on a thread for each of `size` new ranks, and then destroys them.
void on_ranks(int size, void (*body)(ncclComm_t comm, int rank));
/// Checks that this one thread can drive `comms`, as ranks 0 to `size` - 1, through a sum.
void check_working(const ncclComm_t* comms, int size);

ncclConfig_t non_blocking(void);
ncclUniqueId new_id(void);
void nap(int milliseconds);

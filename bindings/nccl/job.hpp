// Work that waits for other ranks or for the GPU, which a non-blocking communicator does in the
// background.
#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "comm.hpp"

namespace allfold::nccl {

struct AsyncJob {
  /// The communicator that it makes or changes.
  CommPtr comm;
  /// The one that it is made from, if any.
  CommPtr parent{};
  bool blocking = true;

  // Jobs that run together take each of these steps in one group, since they may be ranks that
  // wait for each other. The first may be empty.
  std::function<void()> prepare{};
  std::function<void()> finish{};

  /// If set, it runs after the job has failed.
  std::function<void()> clean_up{};
};

/// Gives ncclInProgress at once if none of them blocks. Else it waits, and throws if they fail.
ncclResult_t run_together(const std::vector<AsyncJob>& jobs);

/// Starts a thread that takes none of the application's signals.
std::thread start_background(std::function<void()> body);

}  // namespace allfold::nccl

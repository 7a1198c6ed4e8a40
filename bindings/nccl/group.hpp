// What a thread's open group holds beside the calls, which wait in a group of the C++ API.
#pragma once

#include <functional>

#include "comm.hpp"
#include "job.hpp"

namespace allfold::nccl {

bool in_group();

/// Says that a call on `comm` has been made, or queued.
void note_call(const CommPtr& comm);

/// Each of these runs its argument now, or at the end of the group: set-ups after the calls, and
/// endings after those, even if the group has failed.
ncclResult_t submit_set_up(AsyncJob job);
ncclResult_t submit_ending(std::function<ncclResult_t()> ending);

}  // namespace allfold::nccl

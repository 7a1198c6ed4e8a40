// Which kernel, algorithm and protocol a call with parts takes on the GPUs of one host.
#pragma once

#include <cstddef>

#include "core/call.hpp"
#include "plan/gpu_selector.hpp"

namespace allfold::plan {

/// The kernel `parts` has room for this many in its launch.
inline constexpr std::size_t most_lone_subtrees = 32;

/// Such a call is always staged or in LL packets, and its plan counts elements in place of bytes.
/// `is_alone` is as in `LaunchFacts`. Ranks may differ only in their kernels.
GpuSelection select_gpu_parts(const Call& call, const GpuTopology& topology, Choice forced,
                              int rank, bool is_alone);

}  // namespace allfold::plan

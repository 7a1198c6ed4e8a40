// How a call runs on GPUs. It depends only on facts that all ranks share, so all choose alike.
#pragma once

#include <cstddef>

#include "allfold/options.hpp"
#include "base/signature.hpp"
#include "base/tuning.hpp"

namespace allfold::plan {

struct GpuTopology {
  int ranks = 1;
  /// Whether every rank's kernels can reach every rank's buffers.
  bool shared_addresses = false;
  /// Whether some ranks are processes that take turns on one GPU.
  bool time_sliced = false;

  /// What the scratch memory has room for (protocol/scratch.hpp).
  int channels = 1;
  std::size_t slot_bytes = 0;
  std::size_t piece_bytes = 0;
  std::size_t packet_bytes = 0;
  int queues = 1;
  std::size_t queue_bytes = 0;

  Thresholds thresholds{};
};

struct GpuPlan {
  Choice choice;
  /// The length that `channels` share out, `chunk` bytes at a time.
  std::size_t span = 0;
  std::size_t chunk = 0;
  int channels = 1;
  /// How many hops a staged collective takes at the least.
  int hops = 1;
};

/// `bytes` is the longest piece that one rank has for another. A `forced` direct protocol needs
/// `shared_addresses`.
GpuPlan plan_gpu(CallKind kind, std::size_t bytes, const GpuTopology& topology, Choice forced);

/// Whether one kernel that never waits may do the whole call, if it has every rank's buffers.
bool may_fuse(CallKind kind, Choice forced);
/// What such a kernel counts as.
Choice fused_choice(CallKind kind);

}  // namespace allfold::plan

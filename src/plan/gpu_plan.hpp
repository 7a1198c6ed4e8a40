// How a call on GPUs is cut into channels and rounds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/call.hpp"
#include "plan/gpu_topology.hpp"

namespace allfold::plan {

/// A channel is worth starting for this many bytes of packets from all peers together.
inline constexpr std::size_t packet_grain = 4096;

struct GpuPlan {
  Choice choice;
  /// The length that `channels` share out, `chunk` bytes at a time.
  std::size_t span = 0;
  std::size_t chunk = 0;
  int channels = 1;
  /// How many hops a staged collective takes at the least.
  int hops = 1;
};

/// For an algorithm and a protocol that `select_gpu` has chosen.
GpuPlan plan_gpu(const GpuCall& call, const GpuTopology& topology, Choice choice);
/// For a call with parts. Its `span` and `chunk` count elements.
GpuPlan plan_gpu_parts(const Call& call, const GpuTopology& topology, Choice choice);

/// How much of `bytes` each of `channels` takes at a time in the zero-copy kernel.
std::uint32_t chunk_in_place(std::size_t bytes, int channels);

}  // namespace allfold::plan

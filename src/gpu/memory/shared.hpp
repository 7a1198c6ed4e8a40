// Memory that every rank's kernels can reach.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "bootstrap/bootstrap.hpp"
#include "gpu/runtime/gpu.hpp"
#include "plan/gpu_placement.hpp"

namespace allfold::gpu {

class AddressRange;

/// A region for each rank, end to end. It stays mapped when its owner leaves or dies.
struct Regions {
  /// As kernels see it.
  std::byte* base = nullptr;
  /// As the CPU sees it, if it can.
  std::byte* on_host = nullptr;
  std::size_t stride = 0;
  std::shared_ptr<void> keeper;
  /// Null unless the regions are GPU memory. `keeper` owns it.
  AddressRange* range = nullptr;
};

/// What a rank needs for set-up. The functions below are collective.
struct Setup {
  bootstrap::Bootstrap& bootstrap;
  std::uint64_t team_id;
  const GpuDevice& gpu;
  const plan::GpuPlacement& placement;
  std::span<const plan::GpuPeerInfo> peers;
};

bool all_succeeded(bootstrap::Bootstrap& bootstrap, bool success);

/// Zeroed, pinned host memory. `part` tells a communicator's several apart.
Regions share_host_memory(const Setup& setup, int part, std::size_t bytes);

/// Each rank's region is on its own GPU. Has no `base`, on any rank, if some GPU or process cannot
/// map another's memory. The addresses of one more region are kept free, for multicast.
Regions share_gpu_memory(const Setup& setup, std::size_t bytes);

/// Frees the memory behind `regions`, which no rank may be using, and keeps their addresses.
void unmap_gpu_memory(const Setup& setup, const Regions& regions);
/// Puts new memory at those addresses. If a rank has no room, all return the same ResourceError,
/// with nothing mapped.
[[nodiscard]] std::optional<Error> remap_gpu_memory(const Setup& setup, const Regions& regions);

}  // namespace allfold::gpu

// Memory that every rank's kernels can reach.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "gpu/runtime/gpu.hpp"
#include "health/team.hpp"
#include "plan/gpu_placement.hpp"
#include "util/process.hpp"

namespace allfold::gpu {

class AddressRange;
class MulticastView;

/// A region for each rank, end to end. It stays mapped when its owner leaves or dies.
struct Regions {
  [[nodiscard]] std::byte* of(int rank) const { return base + rank * stride; }

  /// As kernels see it.
  std::byte* base = nullptr;
  /// As the CPU sees it, if it can.
  std::byte* on_host = nullptr;
  std::size_t stride = 0;
  std::shared_ptr<void> keeper;
  /// Null unless the regions are GPU memory. `keeper` owns it.
  AddressRange* range = nullptr;
  /// If not null, `of(ranks)` is the NVSwitch's view of all regions at once.
  std::shared_ptr<MulticastView> multicast{};
};

/// What a rank needs for set-up. The functions below are collective.
struct Setup {
  bootstrap::Bootstrap& bootstrap;
  const health::Team& team;
  const GpuDevice& gpu;
  const plan::GpuPlacement& placement;
};

/// The one `T` that the ranks in this process share for a communicator's `team_id` and a `part` of
/// it. The first to ask makes it from `arguments`, and the last to let go destroys it.
template <class T, class... Arguments>
std::shared_ptr<T> once_in_process(std::uint64_t team_id, int part, Arguments&&... arguments) {
  using Objects = std::map<std::pair<std::uint64_t, int>, std::weak_ptr<T>>;
  auto& [mutex, objects] = per_process<Guarded<Objects>>();
  const std::lock_guard lock(mutex);
  std::erase_if(objects, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<T>& entry = objects[{team_id, part}];
  std::shared_ptr<T> object = entry.lock();
  if (!object) entry = object = std::make_shared<T>(std::forward<Arguments>(arguments)...);
  return object;
}

/// The ranks that pass true, by the communicator's numbers, as an error must name them.
std::vector<int> ranks_where(const Setup& setup, bool condition);
inline bool all_succeeded(const Setup& setup, bool success) {
  return ranks_where(setup, !success).empty();
}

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
/// That error, for these ranks of the communicator.
Error shortage_error(std::vector<int> ranks, std::size_t bytes);

bool supports_multicast(const GpuDevice& gpu);
/// Sets `regions.multicast`. Each rank must have a GPU of its own that supports it, and `regions`
/// be GPU memory. If the driver refuses any rank, all return the same CudaError.
[[nodiscard]] std::optional<Error> map_multicast(const Setup& setup, Regions& regions);
/// Takes `gpu`'s memory out of the view and drops that, if there is one. It is not collective.
/// Without this, the memory stays bound until the last process has dropped the view.
void unmap_multicast(const GpuDevice& gpu, Regions& regions);

}  // namespace allfold::gpu

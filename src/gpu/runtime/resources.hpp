// Set-up of a rank on a GPU: where the ranks are, and the memory through which their kernels talk.
#pragma once

#include <optional>
#include <vector>

#include "gpu/launch/prepare.hpp"
#include "gpu/memory/shared.hpp"

namespace allfold::gpu {

/// What a rank tells the others about itself.
plan::GpuPeerInfo describe_rank(const GpuDevice& gpu, const Settings& settings);

/// The methods that take a bootstrap are collective, and need the GPU to be current.
class RankResources {
 public:
  /// `bootstrap` has this host's ranks, and `everyone` the communicator's. A barrier must come
  /// between this and the first call.
  RankResources(bootstrap::Bootstrap& bootstrap, const health::Team& team, const GpuDevice& gpu,
                std::span<const plan::GpuPeerInfo> everyone, const Options& options,
                const Settings& settings);
  RankResources(const RankResources&) = delete;
  RankResources& operator=(const RankResources&) = delete;
  ~RankResources();

  [[nodiscard]] Setup setup(bootstrap::Bootstrap& bootstrap) const {
    return {bootstrap, team_, gpu_, placement_};
  }
  [[nodiscard]] const plan::GpuPlacement& placement() const { return placement_; }
  [[nodiscard]] const algorithms::DeviceComm& device_comm() const { return device_comm_; }
  /// As the CPU sees them.
  [[nodiscard]] protocol::Mailbox* mailboxes() const {
    return reinterpret_cast<protocol::Mailbox*>(mailboxes_.on_host);
  }
  /// Where long payloads are uploaded: the rank's own, and those of its launch group.
  [[nodiscard]] std::byte* own_uploads() const;
  [[nodiscard]] std::shared_ptr<std::byte> shared_uploads() const;
  /// Only across hosts: the `ProxyCursors`, and the lanes' own scratch memory.
  [[nodiscard]] std::byte* proxy_cursors() const;
  [[nodiscard]] std::byte* lane_scratch() const;
  [[nodiscard]] std::size_t gpu_memory_bytes() const {
    return scratch_.range != nullptr ? scratch_.stride : 0;
  }

  // The addresses stay reserved and the contents come back, so captured graphs remain valid.
  void suspend(bootstrap::Bootstrap& bootstrap);
  [[nodiscard]] std::optional<Error> resume(bootstrap::Bootstrap& bootstrap);

 private:
  const health::Team& team_;
  const GpuDevice& gpu_;
  std::vector<plan::GpuPeerInfo> peers_;
  plan::GpuPlacement placement_;
  Regions mailboxes_;
  Regions scratch_;
  algorithms::DeviceComm device_comm_;
  /// The contents of the rank's region while it is suspended.
  std::vector<std::byte> saved_;
};

}  // namespace allfold::gpu

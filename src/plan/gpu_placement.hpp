// Where the GPU ranks of one host are, and what follows from that.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/settings.hpp"
#include "plan/gpu_geometry.hpp"
#include "plan/gpu_topology.hpp"

namespace allfold::plan {

/// Only what the scratch memory has room for.
GpuTopology topology_of(const Geometry& geometry);

/// What each rank tells the others about itself at set-up.
struct GpuPeerInfo {
  std::uint64_t process;
  std::array<char, 16> gpu;
  int multiprocessors;
  bool under_mps;
  GpuLink link;
  int block_limit;
  std::uint32_t first_epoch;
};

/// For each GPU, how many take turns on it: each process, or all those under MPS together.
std::map<std::array<char, 16>, int> count_turns(std::span<const GpuPeerInfo> everyone);

/// What set-up has found to work between the GPUs.
struct Links {
  /// Whether kernels reach the memory of each other's GPUs.
  bool peer_access = false;
  /// Whether a warp's access to a cache line there is never torn.
  bool whole_lines = false;
  TypeSet multicast = 0;
};

struct GpuPlacement {
  /// Throws InvalidArgumentError for too many ranks. `elsewhere` has the communicator's ranks on
  /// other hosts. Hosts that are containers of one machine can share a GPU.
  GpuPlacement(std::span<const GpuPeerInfo> peers, int rank,
               std::span<const GpuPeerInfo> elsewhere = {});

  [[nodiscard]] GpuTopology topology(const Thresholds& thresholds, bool relaxed,
                                     const Links& links) const;
  /// Whether to ask the driver for multicast, in relaxed mode.
  [[nodiscard]] bool may_multicast() const {
    return own_gpus && !through_host && is_common_rank_count(static_cast<int>(geometry.ranks));
  }
  /// For the log, such as "4 GPU ranks: processes under MPS; up to 33 blocks and ...".
  [[nodiscard]] std::string describe() const;

  Geometry geometry{};
  /// The ranks in this process on this GPU, this one included.
  std::vector<int> launch_group;
  /// Whether this is the lowest rank in its process.
  bool leads_process = true;
  bool one_process = true;
  /// Whether ranks are, or are to be treated as, on several GPUs.
  bool separate_gpus = false;
  /// Whether no two ranks share a GPU.
  bool own_gpus = true;
  /// Whether any launch group has several ranks.
  bool shares_launches = false;
  bool through_host = false;
  bool time_sliced = false;
  /// Whether every rank is in the launch group, so that kernels can use the callers' buffers as
  /// they are.
  bool shared_addresses = false;
  std::uint32_t first_epoch;
  /// The lowest that any rank has set, or 0.
  int block_limit = 0;
};

}  // namespace allfold::plan

// The GPUs that the planner assumes, since it asks no driver.
#pragma once

#include <string_view>
#include <vector>

#include "plan/gpu_placement.hpp"

namespace allfold::planner {

/// What the ranks of one host would tell each other at set-up, if they ran on H100s. `placement` is
/// multicast, nvlink, pcie, mps, time_sliced, threads or thread_graphs.
inline std::vector<plan::GpuPeerInfo> peers_of(int ranks, std::string_view placement,
                                               int block_limit) {
  constexpr int h100_multiprocessors = 132;
  const bool own_gpus = placement == "multicast" || placement == "nvlink" || placement == "pcie";
  std::vector<plan::GpuPeerInfo> peers;
  peers.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    peers.push_back({.process = placement.starts_with("thread") ? 0U : rank,
                     .gpu = {static_cast<char>(own_gpus ? rank : 0)},
                     .multiprocessors = h100_multiprocessors,
                     .under_mps = placement == "mps",
                     .link = GpuLink::automatic,
                     .block_limit = block_limit,
                     .first_epoch = 0});
  }
  return peers;
}

}  // namespace allfold::planner

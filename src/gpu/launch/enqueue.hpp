// Turns calls for one GPU, all in one graph capture or in none, into launches.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "gpu/device/protocol/block.hpp"
#include "gpu/launch/launcher.hpp"
#include "gpu/launch/request.hpp"
#include "gpu/launch/rms_norm.hpp"

namespace allfold::gpu {

/// Launches a group's calls a batch at a time, so that one thread can serve several GPUs in turn.
/// Its user needs `hold_launching`.
class Enqueuer {
 public:
  /// `requests` are in each rank's issue order. `pairs` lists sends, each followed by the receive
  /// that it is known to match. Both must outlive it.
  Enqueuer(std::span<const LaunchRequest> requests, std::span<const LaunchRequest> pairs,
           std::vector<Sequence*> sequences);

  /// Launches the next batch, or a part of it. Returns whether that was the last.
  bool launch_next();
  void launch_all() {
    while (!launch_next()) {
    }
  }

 private:
  [[nodiscard]] const LaunchRequest& first() const {
    return requests_.empty() ? pairs_[0] : requests_[0];
  }
  void plan_batches();
  void launch_all_but_last();
  void begin_observed_batch();

  std::span<const LaunchRequest> requests_;
  std::span<const LaunchRequest> pairs_;
  const bool is_observed_;
  /// The calls of the batch that has begun, if they are.
  LaunchBatch observed_;
  std::optional<Launcher> launcher_;
  std::vector<LaunchBatch> batches_;
  std::size_t next_ = 0;
  /// Those of the next batch, once it has begun.
  std::optional<NormLaunches> norms_;
  /// The batches before this one wait for no rank outside this enqueuer.
  std::size_t first_remote_ = 0;
};

/// The sequences of the ranks that make these calls.
std::vector<Sequence*> own_sequences(std::span<const LaunchRequest> requests,
                                     std::span<const LaunchRequest> pairs = {});

/// Puts calls that talk to other ranks' kernels in one launch, so that they all progress together.
/// `requests` are in issue order. If they have sends or receives, they have at most one collective
/// of each rank. Unless this `is_only_launch` of its group, it keeps to the room in CUDA's queue.
void launch_per_rank(Launcher& launcher, std::span<const LaunchRequest> requests,
                     bool is_only_launch);

/// `batch` has at most one collective of each rank. This launches those that have all their ranks
/// in it and select a single-launch kernel, and returns the other requests, sorted by communicator.
/// Those include calls on which the ranks disagree, which the generic kernel will report.
LaunchBatch launch_complete_collectives(Launcher& launcher, LaunchBatch batch);

void launch_moves(Launcher& launcher, const Capacity& capacity,
                  std::vector<protocol::ByteMove> moves, protocol::LaunchCount count = {});

}  // namespace allfold::gpu

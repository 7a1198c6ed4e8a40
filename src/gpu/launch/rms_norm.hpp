// Launches all-reduces with RMSNorm (plan/gpu_rms_norm.hpp).
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gpu/launch/launcher.hpp"
#include "gpu/launch/request.hpp"

namespace allfold::gpu {

bool has_norm(const LaunchBatch& batch);

/// The calls of a batch that cannot share a launch with other communicators' calls. Every process
/// launches them in the order of their communicators.
class NormLaunches {
 public:
  /// Takes the requests of each communicator that has a fused call out of `batch`, which is sorted
  /// by communicator. `is_only_batch` says whether its group has no other.
  NormLaunches(LaunchBatch& batch, bool is_only_batch);

  [[nodiscard]] bool are_done() const { return next_ == requests_.size(); }
  /// Launches one communicator's call, or if that goes in batches, one of them.
  void launch_next(Launcher& launcher);

 private:
  /// Returns whether that was the last batch.
  bool launch_two_steps(Launcher& launcher, std::span<const LaunchRequest> requests);

  LaunchBatch requests_;
  std::size_t next_ = 0;
  std::size_t batch_ = 0;
  bool is_only_launch_;
};

/// Does the work of all ranks, whose calls these are in rank order, in one kernel. That adds 1 to
/// `counter`, unless it is null.
void launch_norm_for_all(Launcher& launcher, std::span<const LaunchRequest> requests,
                         protocol::LaunchCount count);

}  // namespace allfold::gpu

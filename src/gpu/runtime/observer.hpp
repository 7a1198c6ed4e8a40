// Brings what a rank's kernels have to say of their calls to its monitor: their waits, their
// replays, their stamps, and what their scans have found.
#pragma once

#include <mutex>
#include <optional>
#include <span>

#include "gpu/launch/request.hpp"
#include "gpu/runtime/stamp_reader.hpp"
#include "gpu/runtime/wait_reader.hpp"
#include "plan/gpu_placement.hpp"

namespace allfold::gpu {

/// Processes that take turns on a GPU come to a call in the order of their turns. This keeps them
/// from being blamed for that. `everyone` has all the communicator's ranks.
void excuse_time_slices(const health::Board& board, const GpuDevice& gpu,
                        std::span<const plan::GpuPeerInfo> everyone);

/// Any thread may call it.
class Observer {
 public:
  /// Completes `rank`, whose GPU must be current. `mailbox` is its own, as the CPU sees it.
  Observer(GpuRank& rank, protocol::Mailbox& mailbox, std::uint32_t first_epoch);

  /// For the thread that makes the calls, as `Backend::mark_ready`.
  void mark_ready(std::uint64_t burst, cudaStream_t stream);
  /// It does not call CUDA.
  void collect();
  /// Kernels report their replays only when they wait. This copies the counts from the GPU.
  void fetch_replays();
  /// While it is, the GPU has nothing to fetch.
  void set_suspended(bool is_suspended);

 private:
  GpuRank& rank_;
  protocol::Mailbox& mailbox_;
  std::uint32_t marks_ = 0;
  std::mutex mutex_;
  WaitReader waits_;
  std::optional<StampReader> stamps_;
  /// Apart, since the watchdog must not wait for CUDA.
  std::mutex fetch_mutex_;
  bool is_suspended_ = false;
};

}  // namespace allfold::gpu

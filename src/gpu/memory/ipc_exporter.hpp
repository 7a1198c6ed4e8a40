// Exports a rank's registered allocations, so that peers in other processes, or on other GPUs, can
// use them in place. An allocation is exported while it is registered (memory.hpp), and stays
// allocated until every peer has unmapped it.
//
// A thread imports the peers' allocations, and reclaims this rank's. That cannot wait for the
// rank's next call, which may never come, so the thread outlives the communicator if need be.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "bootstrap/descriptor_inbox.hpp"
#include "gpu/launch/launcher.hpp"
#include "gpu/launch/prepare.hpp"
#include "gpu/memory/memory.hpp"
#include "gpu/memory/registration_table.hpp"
#include "gpu/memory/shared.hpp"
#include "health/team.hpp"

namespace allfold::gpu {

class IpcExporter {
 public:
  /// Collective; a barrier must follow. `sequences` have all of the rank's launches. The result is
  /// to be dropped after the rank's last kernel, and before the team and the sequences.
  static std::shared_ptr<IpcExporter> start(const Setup& setup,
                                            std::vector<const Sequence*> sequences);
  /// For `start`.
  IpcExporter(const Setup& setup, std::vector<const Sequence*> sequences);

  /// Nothing unless the task's buffers are registered, and every peer has those that it would use.
  /// A first export waits for their answers.
  std::optional<algorithms::ZeroCopyTask> offer(const algorithms::PreparedTask& prepared,
                                                Launcher& launcher);

  /// The same for one buffer. Unless it `is_used` by peers, it need only be registered. A graph
  /// that holds a registration takes microseconds longer to launch, so a call that `gains_little`
  /// from zero-copy does not make it hold one.
  std::optional<algorithms::Shifts> export_buffer(const void* data, bool is_used,
                                                  Launcher& launcher, bool gains_little = false);

  /// Has the threads look for exports that are no longer registered.
  static void wake_all();
  /// For a caller's thread that has just dropped a registration: it does their work, and gives the
  /// peers a moment to unmap what it has ended. It may wait for the whole of `waited_for`.
  static void reclaim_all(const GpuDevice* waited_for);

 private:
  struct ExportedAllocation {
    int number;
    std::size_t bytes;
    std::shared_ptr<const void> owner;
    /// Once it has ended.
    Clock::time_point awaited_until{};
  };
  /// What is left after a round of reclaiming.
  struct PendingExports {
    bool any = false;
    /// Whether a peer is expected to unmap something in a moment.
    bool is_imminent = false;
  };

  void run();
  /// Unmaps the peers' exports that have ended, or `all`. That waits for the whole GPU, so unless
  /// the caller `may_wait` it is done only while the process is idle (deferred_free.hpp). Returns
  /// whether none is left. Any thread.
  bool unmap_ended(bool all, bool may_wait);
  void retire();
  PendingExports reclaim(bool may_wait);
  // These need the lock.
  ExportedAllocation* post(const IpcAllocation& allocation,
                           const std::shared_ptr<const void>& owner);
  [[nodiscard]] bool may_post() const;
  /// Returns whether it ended all that are over.
  bool end_exports();
  void forget_returned();

  const GpuDevice& gpu_;
  /// Only for `offer`.
  const health::Team& team_;
  /// Whether other ranks' graphs in this process wait for this one's on the same GPU.
  bool shares_launch_group_;
  std::shared_ptr<bootstrap::SharedMemory> memory_;
  RegistrationTable table_;
  bootstrap::DescriptorInbox inbox_;
  std::mutex unmapping_;
  std::atomic<bool> is_retired_{false};

  std::mutex mutex_;
  std::vector<const Sequence*> sequences_;
  /// By the allocation's identity: a later one may have the same address.
  std::map<std::uint64_t, ExportedAllocation> exports_;
  /// Until they are returned.
  std::vector<ExportedAllocation> ended_;
};

}  // namespace allfold::gpu

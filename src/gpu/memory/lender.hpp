// A rank's loans of its caller's allocations, so that peers in other processes, or on other GPUs,
// can use them in place. An allocation is lent while it is promised (promise.hpp), and stays
// allocated until every peer has unmapped it.
//
// A thread answers the peers' loans and sees this rank's back. They cannot wait for the rank's next
// call, which may never come, so the thread outlives the communicator if need be.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "gpu/launch/launcher.hpp"
#include "gpu/launch/prepare.hpp"
#include "gpu/memory/borrower.hpp"
#include "gpu/memory/ledger.hpp"
#include "gpu/memory/memory.hpp"
#include "gpu/memory/shared.hpp"
#include "health/team.hpp"

namespace allfold::gpu {

class Lender {
 public:
  /// Collective; a barrier must follow. `sequences` have all of the rank's launches. The result is
  /// to be dropped after the rank's last kernel, and before the other two arguments.
  static std::shared_ptr<Lender> start(const Setup& setup, const health::Team& team,
                                       std::vector<const Sequence*> sequences);
  /// For `start`.
  Lender(const Setup& setup, const health::Team& team, std::vector<const Sequence*> sequences);

  /// Nothing unless the task's buffers are promised, and every peer has those that it would use. A
  /// first loan waits for their answers.
  std::optional<algorithms::LentTask> offer(const algorithms::Task& task, Launcher& launcher);

  /// Has the threads look for loans that nothing promises any more.
  static void wake_all();
  /// For a caller's thread that has just dropped a promise: it does their work, and gives the peers
  /// a moment to unmap what it has ended. It may wait for the whole of `waited_for`.
  static void settle_all(const Gpu* waited_for);

 private:
  struct Loan {
    int number;
    std::size_t bytes;
    std::shared_ptr<const void> owner;
    /// Once it has ended.
    Clock::time_point awaited_until{};
  };
  /// What is left after a round of settling.
  struct Pending {
    bool any = false;
    /// Whether a peer is expected to unmap something in a moment.
    bool is_imminent = false;
  };

  void run();
  void retire();
  std::optional<algorithms::Shifts> lend(const void* data, bool is_used, Launcher& launcher);
  Pending settle(bool may_wait);
  // These need the lock.
  Loan* post(const Allocated& allocation, const std::shared_ptr<const void>& owner);
  [[nodiscard]] bool may_post() const;
  /// Returns whether it ended all that are over.
  bool end_loans();
  void forget_returned();

  const Gpu& gpu_;
  /// Only for `offer`.
  const health::Team& team_;
  /// Whether other ranks' graphs in this process wait for this one's on the same GPU.
  bool has_crew_;
  std::shared_ptr<bootstrap::SharedMemory> memory_;
  Ledger ledger_;
  bootstrap::DescriptorInbox inbox_;
  Borrower borrower_;
  std::atomic<bool> is_retired_{false};

  std::mutex mutex_;
  std::vector<const Sequence*> sequences_;
  /// By the allocation's identity: a later one may have the same address.
  std::map<std::uint64_t, Loan> loans_;
  /// Until they are returned.
  std::vector<Loan> ended_;
};

}  // namespace allfold::gpu

// A rank's loans of its caller's allocations, so that peers in other processes, or on other GPUs,
// can use them in place. An allocation is lent while a registration or Allfold's allocator promises
// that it stays. One that a graph has a call on is lent for as long as it exists.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "algorithms/prepare.hpp"
#include "control/ledger.hpp"
#include "control/session.hpp"
#include "cuda/borrower.hpp"
#include "cuda/launcher.hpp"
#include "cuda/memory.hpp"
#include "cuda/shared.hpp"

namespace allfold::cuda {

class Lender {
 public:
  /// Collective. `sequences` have all of the rank's launches.
  Lender(const Setup& setup, control::Session& session, std::vector<const Sequence*> sequences);
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  /// After the rank's last kernel.
  ~Lender();

  /// Needs `hold_launching`. Nothing unless the task's buffers are promised or it is `captured`,
  /// and every peer has those that it would use. A first loan waits for their answers.
  std::optional<algorithms::LentTask> offer(const algorithms::Task& task, bool captured);

  /// For a caller's thread that has just dropped a promise. The process's ranks end the loans that
  /// nothing promises, and unmap those that peers have ended: at rest, or on `waited_for`, a GPU
  /// that the thread has just waited for anyway. It gives peers that do the same a moment to.
  static void settle_all(const Gpu* waited_for);

 private:
  struct Loan {
    int number;
    Allocated allocation;
    /// Whether it had no promise at the start.
    bool is_unasked;
    bool is_captured = false;
    std::weak_ptr<void> promise{};
  };
  struct Ended {
    std::size_t bytes;
    Clock::time_point awaited_until;
  };

  std::optional<algorithms::Shifts> lend(const void* data, bool captured, bool is_used);
  /// Returns whether to look again.
  bool settle(bool may_unmap);
  // These need the lock.
  Loan* post(const Allocated& allocation, bool is_unasked);
  [[nodiscard]] bool may_post(std::size_t bytes, bool is_unasked) const;
  [[nodiscard]] bool is_over(const Loan& loan) const;
  void release_freed();
  void end_loans();
  void forget_returned();

  const Gpu& gpu_;
  control::Session& session_;
  std::vector<const Sequence*> sequences_;
  std::shared_ptr<control::SharedMemory> memory_;
  control::Ledger ledger_;

  std::mutex mutex_;
  /// By the allocation's identity: a later one may have the same address.
  std::map<std::uint64_t, Loan> loans_;
  /// By number, until they are returned.
  std::map<int, Ended> ended_;
  Borrower borrower_;
};

}  // namespace allfold::cuda

// A rank's loans of its caller's allocations, so that peers in other processes, or on other GPUs,
// can use them in place. An allocation is lent while something promises that it stays: a
// registration, Allfold's allocator, or a graph that has a call on it.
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

  /// Needs `hold_launching`. Nothing unless the task's buffers are promised, by `graph` if that is
  /// not empty, and every peer has those that it would use. A first loan waits for their answers.
  std::optional<algorithms::LentTask> offer(const algorithms::Task& task, const Promise& graph);

 private:
  struct Loan {
    int number;
    std::size_t bytes;
    std::vector<std::weak_ptr<void>> promises;
  };

  std::optional<algorithms::Shifts> lend(const void* data, const Promise& graph, bool is_used);
  Loan* post(const Allocated& allocation);
  [[nodiscard]] bool may_post();
  /// Ends the loans that nothing promises. Returns whether any are left.
  bool tend();

  control::Session& session_;
  std::vector<const Sequence*> sequences_;
  std::shared_ptr<control::SharedMemory> memory_;
  control::Ledger ledger_;

  std::mutex mutex_;
  /// By the allocation's identity: a later one may have the same address.
  std::map<std::uint64_t, Loan> loans_;
  /// The bytes of those that have ended, by number, until they are returned.
  std::map<int, std::size_t> ended_;
  std::optional<Borrower> borrower_;
};

}  // namespace allfold::cuda

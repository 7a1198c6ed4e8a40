// Reading other ranks' buffers in place. Within a process any buffer can be lent; between
// processes, one from the arena, or any through the kernel. Borrowers only read, so a rank that
// fails is never written to.
#pragma once

#include <memory>
#include <vector>

#include "cpu/arena.hpp"
#include "cpu/copy.hpp"
#include "cpu/fetching.hpp"
#include "cpu/scratch.hpp"
#include "health/team.hpp"
#include "plan/cpu_plan.hpp"

namespace allfold::cpu {

class ArenaView;

class Lending {
 public:
  /// Spans every use of borrowed memory, and no `co_await`. A lender that fails returns to its
  /// caller, who may free the buffer; so it first waits until no rank in its process is reading.
  class Reading {
   public:
    /// Does nothing unless `borrows`.
    Reading(const Lending& lending, const Call& call, bool borrows)
        : flag_(borrows ? &lending.begin_reading(call) : nullptr) {}
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;
    ~Reading() {
      if (flag_ != nullptr) flag_->store(0, std::memory_order_release);
    }

   private:
    std::atomic<std::uint32_t>* flag_;
  };

  /// Collective.
  Lending(bootstrap::Bootstrap& bootstrap, const health::Team& team, const Scratch& scratch,
          const plan::CpuTopology& topology);

  /// To every rank, or to one.
  [[nodiscard]] Loan lend(const void* data, std::size_t bytes) const {
    return make_loan(data, bytes, one_process_);
  }
  [[nodiscard]] Loan lend_to(int peer, const void* data, std::size_t bytes) const {
    return make_loan(data, bytes, team_.same_process(peer));
  }

  /// For a buffer that those refuse, if its borrowers will only `copy` it.
  [[nodiscard]] Loan lend_through_kernel(const void* data, std::size_t bytes) const;
  [[nodiscard]] static bool is_through_kernel(Loan loan);
  /// Once a borrower's `copy` has been refused.
  void stop_lending_through_kernel() { fetching_.stop_offering(); }

  /// The `bytes` at `offset` in a lent buffer, until the next `borrow` from that rank.
  const std::byte* borrow(int lender, Loan loan, std::size_t offset, std::size_t bytes);

  /// The same bytes, copied. False if the kernel refused: the lender must then stage them.
  [[nodiscard]] bool copy(int lender, Loan loan, std::size_t offset, std::size_t bytes,
                          std::byte* to, const Copier& copier);

  /// Throws if this rank has failed, or one that may lend to `call`. No rank finishes a call while
  /// another reads its buffer, so one that has failed has not done its part.
  void check_lenders(const Call& call) const {
    if (team_.monitor().any_failed() || team_.failed()) [[unlikely]] {
      fail_if_lender_failed(call);
    }
  }

  /// Once the monitor has failed.
  void wait_for_readers() const;

 private:
  struct Peer {
    std::shared_ptr<ArenaView> arena;
    std::shared_ptr<const Mapping> mapping;
  };

  /// Sets the flag that lenders wait for, and returns it.
  [[nodiscard]] std::atomic<std::uint32_t>& begin_reading(const Call& call) const;
  void fail_if_lender_failed(const Call& call) const;
  [[nodiscard]] Loan make_loan(const void* data, std::size_t bytes, bool within_process) const;

  const health::Team& team_;
  const Scratch& scratch_;
  bool one_process_;
  Fetching fetching_;
  std::shared_ptr<Arena> arena_;
  std::vector<Peer> peers_;
};

}  // namespace allfold::cpu

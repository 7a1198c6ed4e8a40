// Loans of memory among the ranks of one host, as a table in memory that they share. An owner posts
// a loan, and each peer maps it and answers with its own address. Once the owner has ended it, each
// peer unmaps it and takes its answer back, which frees the entry.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

namespace allfold::gpu {

/// One rank's view. `borrow` and `sleep` may run beside its other calls.
class Ledger {
 public:
  static constexpr int most_ranks = 16;
  /// Of one owner.
  static constexpr int most_loans = 512;
  static constexpr std::uintptr_t refusal = 1;

  /// What a peer needs in order to map the memory.
  using Ticket = std::array<std::byte, 96>;

  static std::size_t bytes_for(int ranks);
  /// `memory` starts zeroed.
  Ledger(std::byte* memory, int rank, int ranks);

  /// From `attend` until the same thread calls `leave`, or ends, the rank may hold mappings.
  void attend();
  void leave();

  // For the owner.
  [[nodiscard]] bool is_full() const { return first_free() == most_loans; }
  /// The loan's number, unless the table is full.
  std::optional<int> post(const Ticket& ticket);
  /// An address, `refusal`, or 0 while `peer` has not answered.
  [[nodiscard]] std::uintptr_t answer(int loan, int peer) const;
  [[nodiscard]] bool is_answered(int loan) const;
  /// Only one that is answered.
  void end(int loan);
  /// After that, `post` may give its number out again.
  [[nodiscard]] bool is_returned(int loan) const;
  /// Refuses and returns loans on behalf of the peers that no longer attend. Every peer must have
  /// begun to.
  void write_off_absent();

  // For a borrower.
  /// Answers each new loan with what `map` returns.
  void borrow(const std::function<std::uintptr_t(const Ticket&)>& map);
  /// Calls `unmap` for each loan that has ended, or with `all` for every one. One for which that
  /// returns false stays mapped, and then this returns false too.
  bool give_back(const std::function<bool(const Ticket&, std::uintptr_t)>& unmap, bool all = false);

  /// `post` and `end` ring every rank's bell, and a return rings the owner's.
  [[nodiscard]] std::uint32_t rings() const;
  /// Rings this rank's.
  void wake() const { ring(rank_); }
  /// Returns once `rings` is not `heard` or the `limit` has passed, or sooner.
  void sleep(std::uint32_t heard, std::optional<std::chrono::milliseconds> limit = {}) const;

 private:
  enum class State : std::uint8_t { unused, posted, ended };
  struct Entry;
  struct Page;

  [[nodiscard]] int first_free() const;
  void ring(int rank) const;
  [[nodiscard]] bool attends(int rank) const;
  template <class Visit>
  void for_each_of_peers(const Visit& visit) const;

  Page* pages_;
  int rank_;
  int ranks_;
};

}  // namespace allfold::gpu

// The allocations that the ranks of one host export to each other, as a table in shared memory. An
// owner posts an entry, and each peer maps it and answers with its own address. Once the owner has
// ended it, each peer unmaps it and takes its answer back, which frees the entry.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

namespace allfold::gpu {

/// One rank's view. `import_new` and `sleep` may run beside its other calls.
class RegistrationTable {
 public:
  static constexpr int most_ranks = 16;
  /// Of one owner.
  static constexpr int most_exports = 512;
  static constexpr std::uintptr_t refusal = 1;

  /// What a peer needs in order to map the memory.
  using OpaqueHandle = std::array<std::byte, 96>;

  static std::size_t bytes_for(int ranks);
  /// `memory` starts zeroed.
  RegistrationTable(std::byte* memory, int rank, int ranks);

  /// From `mark_alive` until the same thread calls `mark_gone`, or ends, the rank may hold
  /// mappings.
  void mark_alive();
  void mark_gone();

  // For the owner.
  [[nodiscard]] bool is_full() const { return first_free() == most_exports; }
  /// The entry's index, unless the table is full.
  std::optional<int> post(const OpaqueHandle& handle);
  /// An address, `refusal`, or 0 while `peer` has not answered.
  [[nodiscard]] std::uintptr_t answer(int index, int peer) const;
  [[nodiscard]] bool is_answered(int index) const;
  /// Only one that is answered.
  void end(int index);
  /// After that, `post` may give its number out again.
  [[nodiscard]] bool is_returned(int index) const;
  /// Refuses new entries and releases ended ones on behalf of the peers that are gone. Every peer
  /// must have called `mark_alive`.
  void answer_for_dead_peers();

  // For an importer.
  /// Answers each new entry with what `map` returns.
  void import_new(const std::function<std::uintptr_t(const OpaqueHandle&)>& map);
  /// Calls `unmap` for each entry that has ended, or with `all` for every one. One for which that
  /// returns false stays mapped, and then this returns false too.
  bool unmap_ended(const std::function<bool(const OpaqueHandle&, std::uintptr_t)>& unmap,
                   bool all = false);

  /// `post` and `end` notify every rank, and unmapping an ended entry notifies its owner.
  [[nodiscard]] std::uint32_t notifications() const;
  /// Notifies this rank.
  void wake() const { notify(rank_); }
  /// Returns once `notifications` is not `seen` or the `limit` has passed, or sooner.
  void sleep(std::uint32_t seen, std::optional<std::chrono::milliseconds> limit = {}) const;

 private:
  enum class EntryState : std::uint8_t { unused, posted, ended };
  struct TableEntry;
  struct TablePage;

  [[nodiscard]] int first_free() const;
  void notify(int rank) const;
  [[nodiscard]] bool is_alive(int rank) const;
  template <class Visit>
  void for_each_of_peers(const Visit& visit) const;

  TablePage* pages_;
  int rank_;
  int ranks_;
};

}  // namespace allfold::gpu

// Testing every rank's lock, history and wait takes longer the more ranks there are. So on a host
// with many, it is done once for all, by whoever inspects, and the findings go on the board. With
// few ranks, and in a replica, each looks for itself.
#pragma once

#include <cstdint>
#include <span>

#include "bootstrap/shared_memory.hpp"
#include "health/board.hpp"

namespace allfold::health {

class Survey {
 public:
  /// What a waiting rank has reason to look for.
  struct Suspicions {
    bool mismatch = true;
    bool deadlock = true;
  };

  /// `processes` has each rank's `process_token()`. All three must outlive it.
  Survey(const Board& board, const bootstrap::SharedMemory& memory,
         std::span<const std::uint64_t> processes)
      : board_(board), memory_(memory), processes_(processes) {}

  /// On one host. It tests the rank's lock.
  [[nodiscard]] Presence presence(int rank) const;
  /// On one host. Brings the board's `ended` up to date, to within half an inspection period.
  void find_ended_ranks() const;
  /// For each inspection. It also does `find_ended_ranks`.
  [[nodiscard]] Suspicions take_turn() const;
  /// False if all ranks made the same collectives up to a split, for which all have voted.
  [[nodiscard]] bool may_disagree_at_split(std::uint64_t round) const;

 private:
  [[nodiscard]] bool is_shared() const { return board_.inspection_period() > inspection_period; }

  const Board& board_;
  const bootstrap::SharedMemory& memory_;
  std::span<const std::uint64_t> processes_;
};

}  // namespace allfold::health

// The rounds (rounds.hpp) in which a host's ranks meet during a call across hosts. Each lane of
// such a call has rounds of its own, so that it can wait for the network while another works. A
// rank fills its next slot while it still reads the last ones, so no two ranks ever swap theirs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/engine.hpp"

namespace allfold::cpu {

/// What a rank tells its host in a hop.
struct HopNotice {
  /// Counts the rank's collectives.
  std::uint64_t collective;
  Signature signature;
  /// Its input, if it works zero-copy.
  BufferHandle input;
  /// How many chunks its own pieces need.
  std::uint64_t chunks;
};

/// One rank's end of the hops of all lanes. Ranks have the team's numbers.
class Hops {
 public:
  /// Collective.
  Hops(bootstrap::Bootstrap& bootstrap, const CpuEngine& engine, int lanes, std::size_t slot_bytes);

  // The next hop publishes these two. The second has a count for each rank.
  [[nodiscard]] std::byte* next_slot(int lane) const { return slot_of(next_header(lane)); }
  [[nodiscard]] std::uint64_t* next_counts(int lane) const { return counts_of(next_header(lane)); }

  /// Begins the next hop. The result says when it is over.
  Condition post(int lane, const HopNotice& notice);

  // What a rank has published in the latest hop that this one has begun.
  [[nodiscard]] std::byte* slot(int lane, int rank) const { return slot_of(latest(lane, rank)); }
  [[nodiscard]] const std::uint64_t* counts(int lane, int rank) const {
    return counts_of(latest(lane, rank));
  }
  [[nodiscard]] const HopNotice& notice(int lane, int rank) const {
    return latest(lane, rank).notice;
  }

 private:
  /// The counts and the slot follow it.
  struct alignas(64) HopHeader {
    Counter round;
    HopNotice notice;
  };

  [[nodiscard]] HopHeader& header(int lane, int rank, std::uint64_t round) const {
    const std::size_t place = 2 * (static_cast<std::size_t>(lane) * ranks_ + rank) + round % 2;
    return *reinterpret_cast<HopHeader*>(memory_->data() + place * stride_);
  }
  [[nodiscard]] HopHeader& latest(int lane, int rank) const {
    return header(lane, rank, rounds_[lane]);
  }
  [[nodiscard]] HopHeader& next_header(int lane) const {
    return header(lane, rank_, rounds_[lane] + 1);
  }
  [[nodiscard]] std::byte* slot_of(HopHeader& header) const {
    return reinterpret_cast<std::byte*>(&header) + slot_at_;
  }
  static std::uint64_t* counts_of(HopHeader& header) {
    return reinterpret_cast<std::uint64_t*>(&header + 1);
  }

  int rank_;
  int ranks_;
  std::size_t slot_at_;
  std::size_t stride_;
  std::shared_ptr<bootstrap::SharedMemory> memory_;
  /// By lane, the last round that this rank has posted.
  std::vector<std::uint64_t> rounds_;
};

}  // namespace allfold::cpu

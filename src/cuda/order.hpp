// A rank, and one of its calls on the way to a kernel.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "algorithms/prepare.hpp"
#include "base/call.hpp"
#include "control/session.hpp"
#include "cuda/gpu.hpp"
#include "cuda/launcher.hpp"

namespace allfold::cuda {

class Crew;
class Lender;

/// What a kernel that never waits may use.
struct Capacity {
  int multiprocessors;
  /// 0 for no limit.
  int block_limit;
};

struct Rank {
  control::Session& session;
  const Gpu& gpu;
  int block_limit;
  bool starts_early;
  algorithms::Station station;
  /// The launches that this rank makes on its own.
  Sequence sequence;
  std::shared_ptr<Crew> crew;
  /// Null unless the rank can lend, and its peers need mappings.
  Lender* lender = nullptr;
  /// Apart, since the thread that launches for a crew writes them.
  alignas(64) std::atomic<Choice> last_choice{};
  /// Unless 0, the latest collective, which came with an offer: then `last_choice` is what it takes
  /// if that is declined.
  std::atomic<std::uint64_t> offered_call{0};
  std::atomic<CallKind> offered_kind{};

  void note_choice(Choice choice) {
    last_choice.store(choice, std::memory_order_relaxed);
    offered_call.store(0, std::memory_order_relaxed);
  }

  [[nodiscard]] int index() const { return station.at.rank; }
  [[nodiscard]] int size() const { return station.at.ranks(); }
  [[nodiscard]] Capacity capacity_for(int ranks) const {
    return {gpu.multiprocessors(), block_limit * ranks};
  }
};

struct Order {
  Rank* rank;
  const Call* call;
  cudaStream_t stream;
  /// From `capture_of`.
  std::uint64_t capture;
};

}  // namespace allfold::cuda

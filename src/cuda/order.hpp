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
  algorithms::Station station;
  /// The launches that this rank makes on its own.
  Sequence sequence;
  std::shared_ptr<Crew> crew;
  /// Apart, since the thread that launches for a crew writes it.
  alignas(64) std::atomic<Choice> last_choice{};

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

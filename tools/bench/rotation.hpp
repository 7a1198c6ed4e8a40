// The buffers that calls run on: freshly written before each call, and checked after it.
#pragma once

#include <cstddef>
#include <vector>

#include "bench/reference.hpp"
#include "bench/timed_library.hpp"

namespace allfold::bench {

/// Patterns in the runtime's memory.
class PatternTable {
 public:
  PatternTable(DeviceRuntime& runtime, const Patterns& patterns, DataType type);
  [[nodiscard]] const std::byte* of(int source) const {
    return memory_.get() + (source - PieceLabel::reduced) * row_bytes_;
  }

 private:
  Memory memory_;
  std::size_t row_bytes_;
};

/// Room for any of a run's buffers: for each set, an area for inputs, then one for outputs.
struct BufferArena {
  Memory memory;
  std::size_t area_bytes = 0;
  /// How many sets were written, so that no input repeats the one before it.
  std::size_t writes = 0;
};

/// So many eager calls cannot fill CUDA's launch queue.
inline constexpr std::size_t most_queued_calls = 64;

/// Each call of a batch has buffers of its own, a slot. How many slots a set has for `work`.
std::size_t slots_for(const Work& work, const BenchSettings& settings);
/// How large an area must be to hold them.
std::size_t area_bytes_for(const Work& work, const BenchSettings& settings);

/// Sets of buffers for one call, which batches use in turn.
class Rotation {
 public:
  /// With `fixed`, the data does not depend on what went before.
  Rotation(const RankContext& context, BufferArena& arena, const Work& work,
           const PatternTable& patterns, bool fixed = false);

  [[nodiscard]] std::size_t slots() const { return slots_; }
  [[nodiscard]] std::size_t sets() const { return phases_.size(); }
  /// The set that the next batch uses.
  [[nodiscard]] std::size_t current() const { return current_; }
  /// Makes one call on each of a set's first slots.
  void run(TimedLibrary& library, std::size_t set, std::size_t calls) const;

  /// The right content of each output piece in the current set's first slots.
  [[nodiscard]] std::vector<Tiling> outputs(std::size_t calls) const;
  /// Gives the current set new inputs and moves on to the next.
  void advance();

 private:
  [[nodiscard]] std::byte* send(std::size_t set) const;
  [[nodiscard]] std::byte* recv(std::size_t set) const;
  [[nodiscard]] std::vector<Tiling> tile(std::byte* first, const std::vector<PieceLabel>& pieces,
                                         std::size_t calls) const;

  DeviceRuntime& runtime_;
  BufferArena& arena_;
  Work work_;
  WorkBuffers layout_;
  const PatternTable& patterns_;
  bool fixed_;
  bool computes_;
  std::size_t slots_;
  std::size_t stride_;
  /// Where each set's data starts in the patterns.
  std::vector<std::size_t> phases_;
  std::size_t current_ = 0;
};

/// A count of elements.
struct CheckCounts {
  std::size_t checked = 0;
  std::size_t unequal = 0;

  void check(DeviceRuntime& runtime, const std::vector<Tiling>& tilings);
  [[nodiscard]] CheckCounts over_all_ranks(ControlComm& control) const {
    return {control.sum(checked), control.sum(unequal)};
  }
};

/// How a library rounds a floating-point sum of ordinary data, over a series of sizes.
class RoundingCheck {
 public:
  static bool applies_to(const Work& work) { return work.rounds() && work.op == Op::sum; }

  RoundingCheck(const RankContext& context, DataType type);

  /// Makes one untimed call. Counts the elements that differ from the exact sum rounded once, and
  /// those that differ from what the same inputs gave when the series first held them.
  JsonObject take(TimedLibrary& library, BufferArena& arena, const Work& work);

 private:
  RankContext context_;
  PatternTable patterns_;
  /// The earliest result for each element of the pattern; `known_` of them have one.
  Memory earliest_;
  std::size_t known_ = 0;
};

}  // namespace allfold::bench

// The buffers that calls run on: freshly written before each call, and checked after it.
#pragma once

#include <cstddef>
#include <vector>

#include "bench/contender.hpp"
#include "bench/reference.hpp"

namespace allfold::bench {

/// Patterns in the engine's memory.
class PatternTable {
 public:
  PatternTable(Engine& engine, const Patterns& patterns, DataType type);
  [[nodiscard]] const std::byte* of(int source) const {
    return memory_.get() + (source - Piece::reduced) * row_bytes_;
  }

 private:
  Memory memory_;
  std::size_t row_bytes_;
};

/// Room for any of a run's buffers: for each set, an area for inputs, then one for outputs.
struct Arena {
  Memory memory;
  std::size_t area_bytes = 0;
  /// How many sets were written, so that no input repeats the one before it.
  std::size_t writes = 0;
};

/// Each call of a batch has buffers of its own, a slot. How many slots a set has for `work`.
std::size_t slots_for(const Work& work, const Settings& settings);
/// How large an area must be to hold them.
std::size_t area_bytes_for(const Work& work, const Settings& settings);

/// Sets of buffers for one call, which batches use in turn.
class Rotation {
 public:
  /// With `fixed`, the data does not depend on what went before.
  Rotation(const Context& context, Arena& arena, const Work& work, const PatternTable& patterns,
           bool fixed = false);

  [[nodiscard]] std::size_t slots() const { return slots_; }
  [[nodiscard]] std::size_t sets() const { return phases_.size(); }
  /// The set that the next batch uses.
  [[nodiscard]] std::size_t current() const { return current_; }
  /// Makes one call on each of a set's first slots.
  void run(Contender& contender, std::size_t set, std::size_t calls) const;

  /// The right content of each output piece in the current set's first slots.
  [[nodiscard]] std::vector<Tiling> outputs(std::size_t calls) const;
  /// Gives the current set new inputs and moves on to the next.
  void advance();

 private:
  [[nodiscard]] std::byte* send(std::size_t set) const;
  [[nodiscard]] std::byte* recv(std::size_t set) const;
  [[nodiscard]] std::vector<Tiling> tile(std::byte* first, const std::vector<Piece>& pieces,
                                         std::size_t calls) const;

  Engine& engine_;
  Arena& arena_;
  Work work_;
  Layout layout_;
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
struct Tally {
  std::size_t checked = 0;
  std::size_t unequal = 0;

  void check(Engine& engine, const std::vector<Tiling>& tilings);
  [[nodiscard]] Tally over_all_ranks(Team& team) const {
    return {team.sum(checked), team.sum(unequal)};
  }
};

}  // namespace allfold::bench

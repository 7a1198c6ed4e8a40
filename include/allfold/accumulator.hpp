// A reduction whose parts come one at a time.
#pragma once

#include <cstddef>
#include <memory>

#include "allfold/communicator.hpp"

namespace allfold {

/// Takes this rank's parts as they are made, and ends in the bits of a call that got them at once.
/// It keeps at most 2 log2(n) + 1 buffers for n parts, on the communicator's device.
///
/// One thread at a time may use it. On a GPU, its calls must be on one stream or ordered.
class ALLFOLD_API Accumulator {
 public:
  /// Each part has `count` elements of `type`. It is local, and refuses calls once `comm` has
  /// ended.
  Accumulator(Communicator& comm, Parts parts, std::size_t count, DataType type,
              const ReduceOp& op);
  Accumulator(Accumulator&& other) noexcept;
  Accumulator& operator=(Accumulator&& other) noexcept;
  ~Accumulator();

  /// Folds this rank's next part in, which the caller may then overwrite. It is local, and runs at
  /// once even in a group.
  void add(ConstBuffer part, Stream stream = {});
  /// How many of this rank's parts are still to be added.
  [[nodiscard]] int missing() const;
  /// Forgets the parts that have been added.
  void reset();
  /// The memory that its buffers take.
  [[nodiscard]] std::size_t bytes() const;

  // The communicator's calls, once no part is missing. Each leaves it empty for the next parts.

  void all_reduce(Buffer recv, Stream stream = {});
  void reduce(Buffer recv, int root, Stream stream = {});
  void reduce_scatter(Buffer recv, Stream stream = {});
  void reduce_scatter(Pieces pieces, Buffer recv, Stream stream = {});

 private:
  class State;
  [[nodiscard]] State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace allfold

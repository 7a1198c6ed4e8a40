// A call with parts on one host, as a kernel takes it beside its task.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/tree_fold.hpp"
#include "plan/gpu_parts.hpp"

namespace allfold::algorithms {

/// A `TreeSource` for each of all ranks' subtrees follows it. Its task's `span` and `chunk` count
/// elements.
struct PartsProgram {
  [[nodiscard]] ALLFOLD_HOST_DEVICE const protocol::TreeSource* sources() const {
    return reinterpret_cast<const protocol::TreeSource*>(this + 1);
  }

  /// As in `Call` and `CallParts`.
  std::size_t count;
  std::size_t stride;
  std::uint16_t subtrees;
  /// This rank's subtrees.
  std::uint16_t own_first, own_end;
  std::uint16_t leaves;
  std::uint16_t most_bytes;
  DataType result_type;
  FoldWidths widths;
  bool is_folded;
  /// As in `Dealing`.
  bool is_regular;
};

/// The argument of a kernel that runs one such call.
struct LoneParts {
  GpuTask task;
  alignas(PartsProgram) std::byte
      program[sizeof(PartsProgram) + plan::most_lone_subtrees * sizeof(protocol::TreeSource)];
};

/// The argument of a fixed-rank kernel, which sends what that one would. Its task's `span` and
/// `chunk` count the bytes of partials.
struct ShortParts {
  GpuTask task;
  FoldRule rule;
  /// The buffers in the input.
  std::size_t stride;
  int buffers;
  DataType buffer_type;
};

}  // namespace allfold::algorithms

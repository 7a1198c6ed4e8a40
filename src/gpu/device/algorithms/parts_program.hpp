// A call with parts on one host, as a kernel takes it beside its task.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/tree_fold.hpp"
#include "plan/gpu_selector.hpp"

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
  /// Subtree r is rank r's only one, all have one type, and they are joined like leaves.
  bool is_regular;
};

/// The argument of a kernel that runs one such call.
struct LoneParts {
  GpuTask task;
  alignas(PartsProgram) std::byte
      program[sizeof(PartsProgram) + plan::most_lone_subtrees * sizeof(protocol::TreeSource)];
};

}  // namespace allfold::algorithms

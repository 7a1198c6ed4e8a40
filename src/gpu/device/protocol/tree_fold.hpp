// A node of the tree whose sources are parts, or subtrees of any sizes (core/parts.hpp).
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/parts.hpp"

namespace allfold::protocol {

/// A `Subtree`, in few bytes.
struct alignas(8) TreeSource {
  std::uint8_t offset;
  std::uint8_t rank;
  std::uint8_t merges;
  bool partial;
  std::uint16_t parts;
  /// The number of its first buffer in its rank's input.
  std::uint16_t buffer;
};

/// `block.fold_tree` takes a function that returns it, and begins with a barrier.
struct TreeFold {
  struct alignas(16) Source {
    const std::byte* data;
    bool partial;
    int merges;
  };

  [[nodiscard]] constexpr Source source(int index) const {
    if (listed != nullptr) {
      const TreeSource own = listed[index];
      const std::size_t at = own.offset * row + first * widths.of_source(own.partial);
      return {start + own.rank * stride + at, own.partial, own.merges};
    }
    if (pushed == nullptr) return {start + index * stride, partial, merges_after(index, sources)};
    return index + 1 < sources ? Source{start + index * stride, true, 0}
                               : Source{pushed, false, index};
  }

  FoldRule rule;
  /// The rule's, which a GPU would take long to work out.
  FoldWidths widths;
  /// Unless one of the next two says more, the sources lie `stride` bytes apart from here on, are
  /// all `partial` or none is, and are joined like leaves.
  const std::byte* start;
  std::size_t stride = 0;
  /// The sources are subtrees, and the strides lead to their ranks. Each rank has `row` elements of
  /// each, and the fold starts with element `first`.
  const TreeSource* listed = nullptr;
  /// The last source is this part, and it joins the others one after another, as in `StackPush`.
  const std::byte* pushed = nullptr;
  std::byte* to = nullptr;
  /// Null, or a second place for results.
  std::byte* also_to = nullptr;
  std::uint32_t row = 0;
  std::uint32_t first = 0;
  std::uint32_t count;
  int sources = 1;
  bool partial = false;
  bool makes_partials = false;
  /// The one source is copied bit for bit.
  bool copies = false;
};

}  // namespace allfold::protocol

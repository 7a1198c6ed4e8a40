// Which bytes go from whom to whom in a call, as one rank sees it. It follows from the call's row
// in the table of collectives, so one algorithm can serve them all.
#pragma once

#include <algorithm>

#include "core/call.hpp"

namespace allfold {

/// A run of bytes within a buffer.
struct ByteRange {
  /// The part of this range that `window`, counted from its start, covers.
  [[nodiscard]] constexpr ByteRange clip(ByteRange window) const {
    const std::size_t skipped = std::min(window.offset, bytes);
    return {offset + skipped, std::min(window.bytes, bytes - skipped)};
  }

  std::size_t offset;
  std::size_t bytes;
};

/// For a collective.
class Route {
 public:
  Route(const Call& call, int rank)
      : call_(call),
        rank_(rank),
        width_(size_of(call.type)),
        scatters_(allfold::scatters(call.kind)),
        from_root_(is_from_root(call.kind)),
        to_root_(is_to_root(call.kind)) {}

  [[nodiscard]] bool scatters() const { return scatters_; }
  [[nodiscard]] bool has_root() const { return from_root_ || to_root_; }

  /// Whether the rank has data for others.
  [[nodiscard]] bool sends(int rank) const {
    return from_root_ ? rank == call_.root : !to_root_ || rank != call_.root;
  }
  /// Whether the rank's data reaches this rank's output, be it its own.
  [[nodiscard]] bool receives_from(int rank) const {
    return (!to_root_ || rank_ == call_.root) && (!from_root_ || rank == call_.root);
  }

  /// The part of this rank's input that goes to `to`.
  [[nodiscard]] ByteRange outgoing(int to) const {
    if (scatters_) return in_bytes(call_.input_piece(to));
    return {0, width_ * (call_.uneven ? call_.output_piece(rank_).count : call_.count)};
  }
  /// The part of this rank's output that depends on `from`.
  [[nodiscard]] ByteRange incoming(int from) const {
    if (gathers(call_.kind)) return in_bytes(call_.output_piece(from));
    return {0, width_ * (call_.uneven ? call_.input_piece(rank_).count : call_.count)};
  }

  [[nodiscard]] ByteRange in_bytes(Extent extent) const {
    return {extent.offset * width_, extent.count * width_};
  }

 private:
  const Call& call_;
  int rank_;
  std::size_t width_;
  bool scatters_;
  bool from_root_;
  bool to_root_;
};

}  // namespace allfold

// Which bytes go from whom to whom in a collective, as one rank sees it.
#pragma once

#include "core/call.hpp"
#include "cpu/rounds.hpp"
#include "plan/cpu_plan.hpp"

namespace allfold::cpu {

class Route {
 public:
  Route(const Call& call, int rank)
      : call_(call),
        rank_(rank),
        width_(size_of(call.type)),
        addressed_(plan::is_addressed(call.kind)),
        from_root_(call.kind == CallKind::broadcast || call.kind == CallKind::scatter),
        to_root_(call.kind == CallKind::reduce || call.kind == CallKind::gather) {}

  [[nodiscard]] bool addressed() const { return addressed_; }
  /// Whether staging memory has the same writer turn after turn.
  [[nodiscard]] bool is_one_way(int ranks) const {
    return from_root_ || to_root_ || (!addressed_ && ranks > 2 && !is_reduction(call_.kind));
  }
  /// Whether the rank has data for others.
  [[nodiscard]] bool sends(int rank) const {
    return from_root_ ? rank == call_.root : !to_root_ || rank != call_.root;
  }
  /// Whether the rank's data reaches this rank's output, be it its own.
  [[nodiscard]] bool hears(int rank) const {
    return (!to_root_ || rank_ == call_.root) && (!from_root_ || rank == call_.root);
  }

  /// The part of this rank's input that goes to `to`.
  [[nodiscard]] Stretch outgoing(int to) const {
    if (addressed_) return in_bytes(call_.input_piece(to));
    return {0, width_ * (call_.uneven ? call_.output_piece(rank_).count : call_.count)};
  }

  /// The part of this rank's output that depends on `from`.
  [[nodiscard]] Stretch incoming(int from) const {
    if (is_reduction(call_.kind)) return {0, outgoing(rank_).bytes};
    return from_root_ ? Stretch{0, width_ * call_.count} : in_bytes(call_.output_piece(from));
  }

  [[nodiscard]] Stretch in_bytes(Extent extent) const {
    return {extent.offset * width_, extent.count * width_};
  }

 private:
  const Call& call_;
  int rank_;
  std::size_t width_;
  bool addressed_;
  bool from_root_;
  bool to_root_;
};

}  // namespace allfold::cpu

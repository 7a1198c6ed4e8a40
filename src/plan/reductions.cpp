// The reductions across hosts. The ranks offer their inputs to their host. Each rail then reduces
// its share of the elements along the edges of the host tree.
#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "plan/host_operands.hpp"
#include "plan/schedule_builder.hpp"
#include "util/math.hpp"

namespace allfold::plan {
namespace {

Extent overlap(Extent a, Extent b) {
  const std::size_t start = std::max(a.offset, b.offset);
  const std::size_t end = std::min(a.offset + a.count, b.offset + b.count);
  return {start, end - std::min(start, end)};
}

bool contains(Extent whole, Extent part) { return overlap(whole, part).count == part.count; }

/// Calls `visit` with the edges of each step.
template <class Visit>
void for_each_step(std::span<const TreeEdge> edges, const Visit& visit) {
  for (auto first = edges.begin(), last = first; first != edges.end(); first = last) {
    last = std::find_if(first, edges.end(),
                        [&](const TreeEdge& edge) { return edge.step != first->step; });
    visit(std::span{first, last});
  }
}

/// A run of the elements that a rail reduces, which is also one run of each input.
struct InputRun {
  /// Where the element with this number among the rail's is.
  [[nodiscard]] InputPosition from(std::size_t element) const {
    return {start.offset + element - extent.offset, start.staged_at + element - extent.offset};
  }

  /// Among the rail's elements.
  Extent extent;
  Length length;
  InputPosition start;
};

/// One rank's part in reducing its rail's elements. A value is computed only when an edge asks for
/// it, so that what is sent is made first, and straight into the memory that it is sent from.
class RailReduction {
 public:
  /// `runs` lie end to end.
  RailReduction(ScheduleBuilder& builder, HostOperands& operands, const TreePattern& pattern,
                std::vector<InputRun> runs)
      : builder_(builder), operands_(operands), nodes_(builder.tree.nodes), runs_(std::move(runs)) {
    for_each_step(pattern.upward[builder.host], [&](auto edges) { climb(edges); });
  }

  [[nodiscard]] Extent extent_of(TreeSlice slice) const {
    const Extent last = runs_.back().extent;
    return builder_.slice(last.offset + last.count, slice.position, slice.parts);
  }

  [[nodiscard]] Length length_of(Extent extent) const {
    const InputRun* run = run_around(extent);
    if (run == nullptr) return Length::always(extent.count);
    return ScheduleBuilder::part(run->length, {extent.offset - run->extent.offset, extent.count});
  }

  /// For elements that this host owns.
  void write_results(Extent extent, BufferRef to) { compute(builder_.tree.root(), extent, to); }

  /// Moves slices of the results, which start at `results`.
  void move_results(std::span<const TreeEdge> edges, BufferRef results) {
    for_each_step(edges, [&](std::span<const TreeEdge> step) {
      for (const TreeEdge& edge : step) {
        const Extent extent = extent_of(edge.slice);
        const BufferRef place = builder_.after(results, extent.offset);
        if (edge.from == builder_.host) {
          builder_.send(builder_.counterpart(edge.to), place, length_of(extent));
        } else {
          builder_.receive(builder_.counterpart(edge.from), place, length_of(extent));
        }
      }
      builder_.wait();
    });
  }

 private:
  struct HeldValue {
    Extent extent;
    BufferRef place;
  };

  void climb(std::span<const TreeEdge> edges) {
    const int own = builder_.host;
    for (const TreeEdge& edge : edges) {
      const Extent extent = extent_of(edge.slice);
      if (edge.from == own && edge.to != own) {
        builder_.send(builder_.counterpart(edge.to), value(edge.node, extent, BufferKind::network),
                      length_of(extent));
      }
    }
    std::vector<std::pair<int, HeldValue>> arriving;
    for (const TreeEdge& edge : edges) {
      if (edge.from == own) continue;
      const Extent extent = extent_of(edge.slice);
      const BufferRef place =
          builder_.allocate(BufferKind::network, extent.count, content_of(edge.node));
      builder_.receive(builder_.counterpart(edge.from), place, length_of(extent));
      arriving.push_back({edge.node, {extent, place}});
    }
    builder_.start();
    for (const TreeEdge& edge : edges) {
      if (edge.from == edge.to) value(edge.node, extent_of(edge.slice), BufferKind::scratch);
    }
    builder_.wait();
    held_.insert(arriving.begin(), arriving.end());
  }

  [[nodiscard]] Content content_of(int node) const {
    return operands_.content_of(nodes_[node].operands);
  }

  [[nodiscard]] const InputRun* run_around(Extent extent) const {
    const auto run = std::ranges::find_if(
        runs_, [&](const InputRun& each) { return contains(each.extent, extent); });
    return run == runs_.end() || extent.count == 0 ? nullptr : &*run;
  }

  /// Where the node's value is. If this host has yet to compute it, that goes to `buffer`.
  BufferRef value(int node, Extent extent, BufferKind buffer) {
    for (auto [entry, end] = held_.equal_range(node); entry != end; ++entry) {
      const auto& [held, place] = entry->second;
      if (extent.count != 0 && contains(held, extent))
        return builder_.after(place, extent.offset - held.offset);
    }
    if (const InputRun* run = run_around(extent);
        run != nullptr && content_of(node) == Content::inputs && nodes_[node].host == builder_.host)
      return operands_.input(nodes_[node].first, run->from(extent.offset));
    const BufferRef place = builder_.allocate(buffer, extent.count, content_of(node));
    compute(node, extent, place);
    // A GPU would read network memory across PCIe. It rather computes the value again as it waits.
    if (buffer == BufferKind::scratch || !builder_.topology.on_gpus)
      held_.insert({node, {extent, place}});
    return place;
  }

  void compute(int number, Extent extent, BufferRef to) {
    if (extent.count == 0) return;
    const TreeNode& node = nodes_[number];
    if (!node.is_leaf()) {
      const BufferRef left = value(node.left, extent, BufferKind::scratch);
      return builder_.fold(std::array{left, value(node.right, extent, BufferKind::scratch)}, to,
                           length_of(extent));
    }
    for (const InputRun& run : runs_) {
      const Extent part = overlap(run.extent, extent);
      if (part.count == 0) continue;
      operands_.fold(node, run.from(part.offset), builder_.after(to, part.offset - extent.offset),
                     length_of(part));
    }
  }

  ScheduleBuilder& builder_;
  HostOperands& operands_;
  const std::vector<TreeNode>& nodes_;
  std::vector<InputRun> runs_;
  /// By node.
  std::multimap<int, HeldValue> held_;
};

/// The results of a `reduce` go back only along the edges that an operand of the root's host came
/// by. If that host has none, they go by way of the first operand's.
std::vector<TreeEdge> edges_to_root(const ScheduleBuilder& builder) {
  const HostTree& tree = builder.tree;
  const std::vector<TreeEdge>& upward = tree.halving.upward[builder.host];
  const int goal = builder.hosts.of(builder.call.root);
  const int operand = tree.first_operands[goal];
  std::vector<TreeEdge> edges;
  for (auto edge = upward.rbegin(); edge != upward.rend(); ++edge) {
    if (edge->from != edge->to && tree.nodes[edge->node].holds(std::max(operand, 0)))
      edges.push_back({-edge->step, edge->node, edge->to, edge->from, edge->slice});
  }
  const int relay = tree.nodes[0].host;
  if (operand < 0 && (builder.host == relay || builder.host == goal))
    edges.push_back({1, tree.root(), relay, goal, {}});
  return edges;
}

/// Leaves the results of this rank's rail at `destination`, if its host needs them. They travel as
/// `content`.
void reduce_on_rail(ScheduleBuilder& builder, HostOperands& operands, Content content,
                    std::optional<BufferRef> destination) {
  const Extent own = builder.slice(builder.plan.step, builder.index, builder.plan.rails);
  const Length length = ScheduleBuilder::part(builder.share(builder.call.count), own);
  const bool is_doubling = builder.plan.algorithm == Algorithm::one_shot;
  const TreePattern& pattern = is_doubling ? builder.tree.doubling : builder.tree.halving;
  RailReduction reduction(builder, operands, pattern,
                          {{{0, own.count}, length, {own.offset, own.offset}}});

  const std::vector<TreeEdge> edges =
      is_to_root(builder.call.kind) ? edges_to_root(builder) : pattern.downward[builder.host];
  const bool has_place = destination && destination->content == content;
  BufferRef results = has_place ? *destination : BufferRef{.content = content};
  // A GPU keeps the slices that it has computed, and copies out only what it sends. But what it
  // passes on in a later step must be sent from where it arrived.
  const bool passes_on = !edges.empty() && edges.front().step != edges.back().step;
  const bool copies_slices = builder.topology.on_gpus && !is_doubling && !passes_on;
  if (!has_place || (!edges.empty() && !copies_slices))
    results = builder.transferable(results, own.count);
  const auto owners = static_cast<int>(pattern.owners.size());
  for (int position = 0; position < owners; ++position) {
    if (pattern.owners[position] != builder.host) continue;
    const Extent extent =
        reduction.extent_of(is_doubling ? TreeSlice{} : TreeSlice{position, owners});
    reduction.write_results(extent, builder.after(results, extent.offset));
  }
  reduction.move_results(edges, results);
  if (destination) builder.convert(results, *destination, length);
}

/// Which rank's piece of a reduce-scatter lies where.
class PieceLayout {
 public:
  explicit PieceLayout(const ScheduleBuilder& builder) : builder_(builder), staged_at_{0} {
    for (int rank = 0; rank < builder.hosts.ranks(); ++rank)
      staged_at_.push_back(staged_at_.back() + length_of(rank).count);
  }

  [[nodiscard]] Length length_of(int rank) const {
    return builder_.share(builder_.call.input_piece(rank).count);
  }
  [[nodiscard]] std::size_t staged_at(int rank) const { return staged_at_[rank]; }
  [[nodiscard]] std::size_t staged_count() const { return staged_at_.back(); }
  [[nodiscard]] int rail_of(int rank) const {
    return builder_.hosts.index_of(rank) % builder_.plan.rails;
  }

  /// Appends a host's pieces on this rank's rail, and returns where they lie among the rail's.
  Extent add_runs(int host, std::vector<InputRun>& runs) const {
    const auto end = [&] {
      return runs.empty() ? 0 : runs.back().extent.offset + runs.back().extent.count;
    };
    const std::size_t start = end();
    for (const int rank : builder_.hosts.members(host)) {
      if (rail_of(rank) != builder_.index) continue;
      const Length length = length_of(rank);
      runs.push_back({{end(), length.count},
                      length,
                      {builder_.call.input_piece(rank).offset, staged_at(rank)}});
    }
    return {start, end() - start};
  }

  /// Where this rank's piece lies among its host's pieces on its rail.
  [[nodiscard]] std::size_t own_offset() const {
    std::size_t offset = 0;
    for (int index = rail_of(builder_.rank); index < builder_.index; index += builder_.plan.rails)
      offset += length_of(builder_.hosts.members(builder_.host)[index]).count;
    return offset;
  }

 private:
  const ScheduleBuilder& builder_;
  std::vector<std::size_t> staged_at_;
};

/// Leaves the results for this host's pieces on this rank's rail at `destination`.
void scatter_on_rail(ScheduleBuilder& builder, HostOperands& operands, const PieceLayout& layout,
                     BufferRef destination) {
  const TreePattern& pattern = builder.tree.halving;
  const auto owners = static_cast<int>(pattern.owners.size());
  // In the owners' order, equal pieces on a power of two of hosts end up where they are needed.
  std::vector<InputRun> runs;
  std::vector<std::optional<Extent>> extents(builder.hosts.count());
  for (const int host : pattern.owners) {
    if (!extents[host]) extents[host] = layout.add_runs(host, runs);
  }
  const std::vector<std::optional<Extent>> of_owners = extents;
  for (int host = 0; host < builder.hosts.count(); ++host) {
    if (!extents[host]) extents[host] = layout.add_runs(host, runs);
  }

  RailReduction reduction(builder, operands, pattern, std::move(runs));
  const auto deliver = [&](int position, int to) {
    const int from = pattern.owners[position];
    const Extent wanted = extents[to].value_or(Extent{});
    const Extent part = overlap(reduction.extent_of({position, owners}), wanted);
    // A host that gets nothing must still hear that all agree.
    if (part.count == 0 && (of_owners[to] || position != to % owners)) return;
    const BufferRef place =
        to == builder.host
            ? builder.after(destination, part.count == 0 ? 0 : part.offset - wanted.offset)
            : builder.allocate(BufferKind::network, part.count);
    if (from != builder.host)
      return builder.receive(builder.counterpart(from), place, reduction.length_of(part));
    reduction.write_results(part, place);
    if (to != builder.host) builder.send(builder.counterpart(to), place, reduction.length_of(part));
  };
  for (int position = 0; position < owners; ++position) {
    const bool owns = pattern.owners[position] == builder.host;
    for (int to = 0; to < builder.hosts.count(); ++to) {
      if (owns || to == builder.host) deliver(position, to);
    }
  }
  builder.wait();
}

}  // namespace

void schedule_sliced_reduction(ScheduleBuilder& builder) {
  const Call& call = builder.call;
  const Length whole = builder.share(call.count);
  const auto slice_of = [&](int rail) {
    return builder.slice(builder.plan.step, rail, builder.plan.rails);
  };
  HostOperands operands(builder, builder.plan.step,
                        divide_up(builder.plan.step, builder.plan.rails));
  for (int rail = 0; rail < builder.plan.rails; ++rail) {
    const Extent slice = slice_of(rail);
    if (rail != builder.index)
      operands.offer({slice.offset, slice.offset}, ScheduleBuilder::part(whole, slice));
  }
  builder.hop();

  const bool to_all = is_among_all(call.kind);
  const bool host_needs_results = to_all || builder.hosts.of(call.root) == builder.host;
  const bool has_barrier = (!to_all && builder.topology.on_gpus) || !builder.tree.has_every_host();
  const Content content = call.narrows_at_root()
                              ? operands.content_of(builder.tree.nodes.back().operands)
                              : Content::results;
  const auto with_content = [&](BufferRef place) {
    place.content = content;
    return place;
  };
  if (has_barrier) builder.begin_barrier();
  if (builder.is_on_rail()) {
    const BufferRef destination =
        builder.is_alone() ? builder.output() : with_content(builder.staging());
    reduce_on_rail(builder, operands, content,
                   host_needs_results ? std::optional{destination} : std::nullopt);
  }
  if (has_barrier) builder.end_barrier();
  if (host_needs_results || has_barrier) builder.hop();

  if (builder.is_alone() || !(to_all || builder.rank == call.root)) return;
  for (int rail = 0; rail < builder.plan.rails; ++rail) {
    const Extent slice = slice_of(rail);
    builder.convert(with_content(builder.staged(rail)), builder.output(slice.offset),
                    ScheduleBuilder::part(whole, slice));
  }
}

void schedule_reduce_scatter(ScheduleBuilder& builder) {
  const PieceLayout layout(builder);
  HostOperands operands(builder, layout.staged_count(), builder.plan.step);
  for (int rank = 0; rank < builder.hosts.ranks(); ++rank) {
    if (layout.rail_of(rank) == builder.index) continue;
    operands.offer({builder.call.input_piece(rank).offset, layout.staged_at(rank)},
                   layout.length_of(rank));
  }
  builder.hop();

  const bool all_are_on_rails = builder.members() == builder.plan.rails;
  const bool has_barrier = !builder.tree.has_every_host();
  if (has_barrier) builder.begin_barrier();
  if (builder.is_on_rail())
    scatter_on_rail(builder, operands, layout,
                    all_are_on_rails ? builder.output() : builder.staging());
  if (has_barrier) builder.end_barrier();
  if (all_are_on_rails) return has_barrier ? builder.hop() : builder.hop_for_zero_copy();
  builder.hop();
  builder.copy(builder.staged(layout.rail_of(builder.rank), layout.own_offset()), builder.output(),
               layout.length_of(builder.rank));
}

}  // namespace allfold::plan

// The table of collectives: one row for each kind of call. Routes, plans, kernels and messages all
// read it, so a new kind needs code of its own only where its row does not describe it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

namespace allfold {

/// In the order of the table's rows. Ranks exchange these numbers, so a new kind goes last.
enum class CallKind : std::uint8_t {
  none,
  all_reduce,
  reduce,
  reduce_scatter,
  reduce_scatter_uneven,
  all_gather,
  all_gather_uneven,
  gather,
  scatter,
  broadcast,
  all_to_all,
  all_to_all_uneven,
  barrier,
  split,
  send,
  recv,
  suspend,
  resume,
  all_reduce_rms_norm,
  grow,
  /// Not a kind, but their number.
  kind_count,
};

/// Which ranks have data for which. `peers_of` in core/route.hpp defines each.
enum class Flow : std::uint8_t { none, among_all, to_root, from_root, to_peer, from_peer };

struct CollectiveRow {
  enum Flag : std::uint8_t {
    /// A receiver combines what it gets with an operator. Otherwise it copies.
    reduces = 1,
    /// The input has a piece for each receiver. Otherwise all get the whole of it.
    scatters = 2,
    /// The output has a piece from each sender.
    gathers = 4,
    /// The caller gives each piece's length.
    uneven = 8,
  };

  [[nodiscard]] constexpr bool has(unsigned wanted) const { return (flags & wanted) == wanted; }

  CallKind kind;
  /// The public method's name, which uneven forms share with even ones.
  std::string_view name;
  Flow flow = Flow::none;
  unsigned flags = 0;
};

inline constexpr auto collective_table = [] {
  using enum CallKind;
  using enum CollectiveRow::Flag;
  return std::to_array<CollectiveRow>({
      {none, "nothing"},
      {all_reduce, "all_reduce", Flow::among_all, reduces},
      {reduce, "reduce", Flow::to_root, reduces},
      {reduce_scatter, "reduce_scatter", Flow::among_all, reduces | scatters},
      {reduce_scatter_uneven, "reduce_scatter", Flow::among_all, reduces | scatters | uneven},
      {all_gather, "all_gather", Flow::among_all, gathers},
      {all_gather_uneven, "all_gather", Flow::among_all, gathers | uneven},
      {gather, "gather", Flow::to_root, gathers},
      {scatter, "scatter", Flow::from_root, scatters},
      {broadcast, "broadcast", Flow::from_root},
      {all_to_all, "all_to_all", Flow::among_all, scatters | gathers},
      {all_to_all_uneven, "all_to_all", Flow::among_all, scatters | gathers | uneven},
      {barrier, "barrier"},
      {split, "split"},
      {send, "send", Flow::to_peer},
      {recv, "recv", Flow::from_peer},
      {suspend, "suspend"},
      {resume, "resume"},
      {all_reduce_rms_norm, "all_reduce_rms_norm", Flow::among_all, reduces},
      {grow, "grow"},
  });
}();

/// Whether the algorithms serve the row's combination of flow and flags. They would run any other
/// as something that it is not.
constexpr bool has_algorithm(const CollectiveRow& row) {
  using enum CollectiveRow::Flag;
  const auto is_one_of = [&](auto... flags) {
    return ((row.flags == static_cast<unsigned>(flags)) || ...);
  };
  switch (row.flow) {
    case Flow::among_all:
      return is_one_of(reduces, reduces | scatters, reduces | scatters | uneven, gathers,
                       gathers | uneven, scatters | gathers, scatters | gathers | uneven);
    case Flow::to_root: return is_one_of(reduces, gathers);
    case Flow::from_root: return is_one_of(0, scatters);
    case Flow::to_peer: return row.kind == CallKind::send && row.flags == 0;
    case Flow::from_peer: return row.kind == CallKind::recv && row.flags == 0;
    // Any other flow copies whole buffers.
    default: return row.flags == 0;
  }
}

static_assert(
    [] {
      std::size_t index = 0;
      for (const CollectiveRow& row : collective_table) {
        if (static_cast<std::size_t>(row.kind) != index++) return false;
      }
      return index == static_cast<std::size_t>(CallKind::kind_count);
    }(),
    "the table needs one row for each CallKind, in order");
static_assert(std::ranges::all_of(collective_table, has_algorithm),
              "no algorithm serves a row's combination of flow and flags");

/// A peer can supply any bits, and those of no kind count as `none`.
constexpr const CollectiveRow& row_of(CallKind kind) {
  const auto index = static_cast<std::size_t>(kind);
  return collective_table[index < collective_table.size() ? index : 0];
}

constexpr std::string_view name(CallKind kind) { return row_of(kind).name; }

/// A bit for each kind whose row passes `Test`. Kernels cannot read the table, but can test this.
template <auto Test>
inline constexpr std::uint32_t kinds_where = [] {
  static_assert(collective_table.size() <= 32);
  std::uint32_t kinds = 0;
  for (const CollectiveRow& row : collective_table)
    kinds |= Test(row) ? 1U << static_cast<unsigned>(row.kind) : 0;
  return kinds;
}();

template <auto Test>
constexpr bool passes(CallKind kind) {
  constexpr std::uint32_t kinds = kinds_where<Test>;
  constexpr int first = std::countr_zero(kinds);
  constexpr int count = std::popcount(kinds);
  // For neighbouring rows a comparison takes a kernel fewer instructions than a shift does.
  if constexpr (first + count + std::countl_zero(kinds) == 32) {
    return kind >= static_cast<CallKind>(first) && kind < static_cast<CallKind>(first + count);
  } else {
    return (kinds >> (static_cast<unsigned>(kind) & 31U) & 1U) != 0;
  }
}

template <unsigned Present, unsigned Absent = 0>
constexpr bool has_flags(const CollectiveRow& row) {
  return row.has(Present) && (row.flags & Absent) == 0;
}

template <Flow... Flows>
constexpr bool has_flow(const CollectiveRow& row) {
  return ((row.flow == Flows) || ...);
}

// The tests that exclude flows, rather than list them, also hold for a new flow.
template <Flow... Flows>
constexpr bool is_data_collective_except(const CollectiveRow& row) {
  return !has_flow<Flow::none, Flow::to_peer, Flow::from_peer, Flows...>(row);
}

constexpr bool is_rootless(const CollectiveRow& row) {
  return is_data_collective_except<Flow::to_root, Flow::from_root>(row);
}

/// Whether the ranks trade the contents of their buffers, with an output laid out like the input.
constexpr bool exchanges_buffers(const CollectiveRow& row) {
  using enum CollectiveRow::Flag;
  return is_rootless(row) && !row.has(reduces) && row.has(scatters) == row.has(gathers);
}

constexpr bool is_point_to_point(CallKind kind) {
  return passes<has_flow<Flow::to_peer, Flow::from_peer>>(kind);
}
constexpr bool is_to_root(CallKind kind) { return passes<has_flow<Flow::to_root>>(kind); }
constexpr bool is_from_root(CallKind kind) { return passes<has_flow<Flow::from_root>>(kind); }
constexpr bool is_among_all(CallKind kind) { return passes<has_flow<Flow::among_all>>(kind); }
/// Whether it is a collective that moves the caller's data.
constexpr bool moves_data(CallKind kind) { return passes<is_data_collective_except<>>(kind); }

constexpr bool is_reduction(CallKind kind) {
  return passes<has_flags<CollectiveRow::reduces>>(kind);
}
constexpr bool scatters(CallKind kind) { return passes<has_flags<CollectiveRow::scatters>>(kind); }
constexpr bool gathers(CallKind kind) { return passes<has_flags<CollectiveRow::gathers>>(kind); }
constexpr bool is_uneven(CallKind kind) { return passes<has_flags<CollectiveRow::uneven>>(kind); }

/// Whether each rank may reduce a slice on behalf of the others.
constexpr bool has_slices(CallKind kind) {
  return passes<has_flags<CollectiveRow::reduces, CollectiveRow::scatters>>(kind);
}
/// Whether only the two ends of a piece know its length.
constexpr bool has_pairwise_counts(CallKind kind) {
  return passes<
      has_flags<CollectiveRow::scatters | CollectiveRow::gathers | CollectiveRow::uneven>>(kind);
}
/// Whether a rank that works in place overwrites the very bytes that its peers need.
constexpr bool overwrites_input_in_place(CallKind kind) {
  return passes<is_rootless>(kind) && scatters(kind) == gathers(kind);
}
/// Whether it overwrites them with copies of other ranks' bytes, as an all-to-all does.
constexpr bool copies_over_input_in_place(CallKind kind) { return passes<exchanges_buffers>(kind); }

}  // namespace allfold

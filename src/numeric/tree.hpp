// The order of every reduction: a pairwise tree over the ranks. `leaf(rank)` gives a value of any
// type, a whole vector for one, and `combine(left, right)` joins two. Such values are not declared
// const here, because GCC 12 keeps a const struct in memory.
#pragma once

#include "numeric/format.hpp"

namespace allfold::numeric {

/// The most ranks that `fold` takes is 2 to this power.
inline constexpr int max_tree_height = 12;

/// How many of `Ranks` ranks are in the left subtree: the largest power of two below it.
template <int Ranks>
inline constexpr int left_ranks = 2 * left_ranks<(Ranks + 1) / 2>;
template <>
inline constexpr int left_ranks<2> = 1;

/// Folds ranks [first, first + Ranks) in straight-line code.
template <int Ranks, class Leaf, class Combine>
ALLFOLD_HOST_DEVICE auto fold_fixed(const Leaf& leaf, const Combine& combine, int first = 0) {
  if constexpr (Ranks == 1) {
    return leaf(first);
  } else {
    constexpr int half = left_ranks<Ranks>;
    auto left = fold_fixed<half>(leaf, combine, first);
    return combine(left, fold_fixed<Ranks - half>(leaf, combine, first + half));
  }
}

/// Folds ranks [first, first + ranks), for `ranks` from 1 to `Limit`, a power of two. It has
/// `Limit` calls of `leaf` and no indexed array, so a GPU keeps everything in registers.
template <int Limit, class Leaf, class Combine>
ALLFOLD_HOST_DEVICE auto fold_up_to(int ranks, const Leaf& leaf, const Combine& combine,
                                    int first = 0) {
  static_assert((Limit & (Limit - 1)) == 0);
  if constexpr (Limit == 1) {
    return leaf(first);
  } else {
    constexpr int half = Limit / 2;
    auto left = fold_up_to<half>(ranks, leaf, combine, first);
    if (ranks <= half) return left;
    return combine(left, fold_up_to<half>(ranks - half, leaf, combine, first + half));
  }
}

/// Folds any number of ranks from 1. An aligned block of 2^k ranks is a subtree, so a leaf may
/// itself be such a block, or the shorter last one, folded by `fold_up_to`.
template <class Leaf, class Combine>
ALLFOLD_HOST_DEVICE auto fold(int ranks, const Leaf& leaf, const Combine& combine) {
  // The finished subtrees that wait for a right sibling, tallest first: one for each set bit of
  // the number of leaves so far.
  decltype(leaf(0)) waiting[max_tree_height];
  int depth = 0;
  for (int rank = 0;; ++rank) {
    auto value = leaf(rank);
    if (rank == ranks - 1) {
      while (depth > 0) value = combine(waiting[--depth], value);
      return value;
    }
    for (int carry = rank; (carry & 1) != 0; carry >>= 1) value = combine(waiting[--depth], value);
    waiting[depth++] = value;
  }
}

}  // namespace allfold::numeric

// The passes of RMSNorm over one row: numeric/rms_norm.hpp for whole vectors.
#include <cstring>

#include "numeric/cpu_rms_norm.hpp"
#include "numeric/simd/codec.hpp"
#include "numeric/tree.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {
namespace {

/// The tree sum of many values. A vector's lanes hold the sums of consecutive subtrees of one
/// height, so two such vectors make one of the next height.
class SumTree {
 public:
  static Floats join(Floats left, Floats right) {
    const VectorPair<Floats> parts = separate(VectorPair<Floats>{left, right});
    return parts.first + parts.second;
  }

  /// Each has the same height.
  void add(Floats sums) {
    int height = 0;
    for (; (count_ >> height & 1) != 0; ++height) sums = join(waiting_[height], sums);
    waiting_[height] = sums;
    ++count_;
  }

  /// Pads the tree with zeros.
  [[nodiscard]] float total() const {
    Floats sums{};
    for (int height = 0; count_ >> height != 0; ++height)
      sums = (count_ >> height & 1) != 0 ? join(waiting_[height], sums) : join(sums, Floats{});
    for (std::size_t left = float_lanes; left > 1; left /= 2) sums = join(sums, Floats{});
    return sums[0];
  }

 private:
  /// For each set bit of `count_`, a subtree that waits for its right sibling.
  Floats waiting_[16];
  unsigned count_ = 0;
};

template <DataType Type>
class RowPasses {
 public:
  static constexpr RowKernels kernels() {
    return {sum_squares, add_residual, largest, write, write_float8};
  }

 private:
  /// The loops take this many elements at once, in the order in which the codec widens them.
  using Two = VectorPair<Floats>;
  static constexpr std::size_t width = size_of(Type);
  static constexpr std::size_t pair_bytes = 2 * float_lanes * width;
  static constexpr bool is_in_order =
      width == 4 || (Type == DataType::float16 && halves_keep_order);
  /// Squares are summed in registers for this many pairs.
  static constexpr int block_pairs = 4;
  static constexpr std::size_t block_bytes = block_pairs * pair_bytes;

  /// The end of a row, and zeros after it.
  template <std::size_t Size>
  struct Padded {
    Padded(const std::byte* from, std::size_t size) { std::memcpy(bytes, from, size); }
    std::byte bytes[Size]{};
  };

  /// Into the second cache, since the first holds little more than the current rows.
  template <std::size_t Size>
  static void prefetch(const std::byte* from) {
    constexpr std::size_t cache_line = 64;
#pragma GCC unroll 8
    for (std::size_t at = 0; at < Size; at += cache_line) __builtin_prefetch(from + at, 0, 2);
  }

  static Two widen(const std::byte* from) {
    if constexpr (width == 4) {
      return {load<Floats>(from), load<Floats>(from + vector_bytes)};
    } else {
      return VectorCodec<Type>::widen(from);
    }
  }

  /// Stores the values, and returns what they have been rounded to.
  static Two narrow(std::byte* to, Two values) {
    if constexpr (width == 4) {
      store(to, VectorCodec<Type>::narrow(values.first));
      store(to + vector_bytes, VectorCodec<Type>::narrow(values.second));
      return values;
    } else {
      store(to, VectorCodec<Type>::narrow(values));
      return widen(to);
    }
  }

  static Two rounded(Two values) {
    std::byte stored[pair_bytes];
    return narrow(stored, values);
  }

  static Two even_and_odd(Two values) { return is_in_order ? separate(values) : values; }

  /// `pair(at)` gives the values that are `at` bytes into the block.
  template <class Pair>
  static Floats squares_of_block(const Pair& pair) {
    const auto leaf = [&](int index) {
      Two values = pair(index * pair_bytes);
      values = even_and_odd(values * values);
      return values.first + values.second;
    };
    return fold_fixed<block_pairs>(leaf, [](Floats a, Floats b) { return SumTree::join(a, b); });
  }

  [[gnu::flatten]] static float sum_squares(const std::byte* sums, std::size_t length,
                                            const std::byte* ahead) {
    SumTree tree;
    const auto add_block = [&](const std::byte* block) {
      tree.add(squares_of_block([&](std::size_t at) { return widen(block + at); }));
    };
    const std::size_t bytes = length * width;
    std::size_t at = 0;
    for (; at + block_bytes <= bytes; at += block_bytes) {
      prefetch<block_bytes>(ahead + at);
      add_block(sums + at);
    }
    if (at != bytes) add_block(Padded<block_bytes>(sums + at, bytes - at).bytes);
    return tree.total();
  }

  [[gnu::flatten]] static float add_residual(const std::byte* sums, std::byte* residual,
                                             std::size_t length, const std::byte* ahead) {
    SumTree tree;
    const auto add_block = [&](const std::byte* block, std::byte* updated) {
      tree.add(squares_of_block([&](std::size_t at) {
        return narrow(updated + at, widen(block + at) + widen(updated + at));
      }));
    };
    const std::size_t bytes = length * width;
    std::size_t at = 0;
    for (; at + block_bytes <= bytes; at += block_bytes) {
      prefetch<block_bytes>(ahead + at);
      add_block(sums + at, residual + at);
    }
    if (at != bytes) {
      Padded<block_bytes> end(residual + at, bytes - at);
      add_block(Padded<block_bytes>(sums + at, bytes - at).bytes, end.bytes);
      std::memcpy(residual + at, end.bytes, bytes - at);
    }
    return tree.total();
  }

  /// Calls `visit(first, count, pair)` for each run of up to `Pairs` pairs of the row. `first` and
  /// `count` are in elements, and `pair(index)` gives that pair of the output, not yet narrowed.
  template <int Pairs, class Visit>
  static void each_run(WeightedRow row, const Visit& visit) {
    constexpr std::size_t elements = Pairs * pair_bytes / width;
    const Two offset{splat(row.weight_offset), splat(row.weight_offset)};
    const auto run = [&](std::size_t first, std::size_t count, const std::byte* values,
                         const std::byte* weight) {
      visit(first, count, [&](int index) {
        const std::size_t at = index * pair_bytes;
        return widen(values + at) * row.factor * (widen(weight + at) + offset);
      });
    };
    std::size_t first = 0;
    for (; first + elements <= row.length; first += elements) {
      prefetch<elements * width>(row.ahead + first * width);
      run(first, elements, row.values + first * width, row.weight + first * width);
    }
    if (const std::size_t count = row.length - first; count != 0) {
      using End = Padded<Pairs * pair_bytes>;
      run(first, count, End(row.values + first * width, count * width).bytes,
          End(row.weight + first * width, count * width).bytes);
    }
  }

  /// Rounding keeps the order of magnitudes, so only the greatest ones need it.
  [[gnu::flatten]] static std::uint32_t largest(const WeightedRow& row) {
    Vector<std::int32_t> most{};
    const auto include = [&](Two values) {
      const auto magnitude = [](Floats part) { return as<std::int32_t>(part) & 0x7FFF'FFFF; };
      most = greater(most, greater(magnitude(values.first), magnitude(values.second)));
    };
    each_run<1>(row, [&](std::size_t /*first*/, std::size_t count, const auto& pair) {
      if (count * width == pair_bytes) return include(pair(0));
      // An infinite factor makes NaN of the padding.
      std::byte stored[pair_bytes];
      narrow(stored, pair(0));
      include(widen(Padded<pair_bytes>(stored, count * width).bytes));
    });
    const Floats unrounded = as<float>(most);
    most = Vector<std::int32_t>{};
    include(rounded({unrounded, Floats{}}));
    std::int32_t result = 0;
    for (std::size_t lane = 0; lane < float_lanes; ++lane) result = greater(result, +most[lane]);
    return result;
  }

  [[gnu::flatten]] static void write(const WeightedRow& row, std::byte* output) {
    each_run<1>(row, [&](std::size_t first, std::size_t count, const auto& pair) {
      std::byte stored[pair_bytes];
      narrow(stored, pair(0));
      std::memcpy(output + first * width, stored, count * width);
    });
  }

  [[gnu::flatten]] static void write_float8(const WeightedRow& row, float inverse_scale,
                                            std::byte* output) {
    using Float8 = VectorCodec<DataType::float8_e4m3>;
    each_run<2>(row, [&](std::size_t first, std::size_t count, const auto& pair) {
      const auto scaled = [&](int index) {
        return even_and_odd(round_to_odd(rounded(pair(index)) * inverse_scale * Float8::scale));
      };
      const auto as_halves = [](Two values) {
        return halves_keep_order ? values : separate(values);
      };
      Two low = scaled(0);
      Two high = scaled(1);
      const Bytes codes = Float8::narrow(
          {as_halves({low.first, high.first}), as_halves({low.second, high.second})});
      std::memcpy(output + first, &codes, count);
    });
  }
};

}  // namespace

constinit const RowKernelTable row_kernels = [] {
  RowKernelTable table{};
  table[static_cast<std::size_t>(DataType::float16)] = RowPasses<DataType::float16>::kernels();
  table[static_cast<std::size_t>(DataType::bfloat16)] = RowPasses<DataType::bfloat16>::kernels();
  table[static_cast<std::size_t>(DataType::float32)] = RowPasses<DataType::float32>::kernels();
  return table;
}();

}  // namespace allfold::numeric::ALLFOLD_SIMD

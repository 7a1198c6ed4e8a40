// The loops of the CPU's reductions.
#include <cstddef>
#include <cstdint>

#include "numeric/cpu_reduce.hpp"
#include "numeric/dispatch.hpp"
#include "numeric/float_mode.hpp"
#include "numeric/simd/conversions.hpp"
#include "numeric/simd/float8_sums.hpp"
#include "numeric/simd/outputs.hpp"
#include "numeric/simd/partial.hpp"
#include "numeric/simd/reducers.hpp"
#include "numeric/tree.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {
namespace {

/// Ranks are taken in aligned blocks of this many. Each is a subtree, and stays in registers.
constexpr int block_ranks = 8;

/// One block's share of a step that is shorter than a vector, copied into whole vectors.
struct ShortInputs {
  // Out of line, like `write_short`: a copy in each kernel would double the time to compile.
  [[gnu::noinline]] void read(const std::byte* const* from, int ranks, std::size_t at,
                              std::size_t size) {
    with_ends(size, [&](auto ends) {
      for (int rank = 0; rank < ranks; ++rank) {
        vectors[rank] = as<std::uint8_t>(ends.read(from[rank] + at, size));
        inputs[rank] = reinterpret_cast<const std::byte*>(&vectors[rank]);
      }
    });
  }

  Bytes vectors[block_ranks];
  const std::byte* inputs[block_ranks];
};

[[gnu::noinline]] void write_short(Outputs outputs, std::size_t at, std::size_t size,
                                   Bytes result) {
  with_ends(size, [&](auto ends) { outputs.write_ends(ends, at, size, result); });
}

template <DataType Type, Op Operator>
struct Kernel {
  using Arithmetic = VectorReducer<Type, Operator>;

  static constexpr bool is_common =
      Operator == Op::sum || (Operator == Op::avg && is_floating(Type));
  /// Each number of ranks from 2 to this has a loop of its own.
  static constexpr int most_fixed_ranks = is_common ? block_ranks : 2;
  /// A few counters or losses are the usual tiny message, and there every nanosecond shows.
  static constexpr bool has_tiny_path = is_common && size_of(Type) >= 4;

  static std::uint64_t scalar_of(const std::uint64_t* scalars, int rank) {
    return Operator == Op::premul_sum ? scalars[rank] : 0;
  }

  /// Reduces less than a vector on one block of ranks.
  [[gnu::flatten]] static void reduce_tiny(const Reduction& reduction) {
    const Arithmetic arithmetic(reduction.ranks);
    const std::size_t size = reduction.bytes;
    with_ends<size_of(Type)>(size, [&](auto ends) {
      auto leaf = [&](int rank) {
        const Longs lanes = ends.read(reduction.inputs[rank], size);
        return Arithmetic::leaf(reinterpret_cast<const std::byte*>(&lanes), 0);
      };
      const Bytes result =
          arithmetic.finish(fold_up_to<block_ranks>(reduction.ranks, leaf, arithmetic));
      Outputs(reduction).write_ends(ends, 0, size, result);
    });
  }

  /// Reduces the whole vectors, and returns where they end.
  template <int Ranks>
  [[gnu::flatten, gnu::noinline]] static std::size_t reduce_fixed(const Reduction& reduction) {
    const Outputs outputs(reduction);
    const std::byte* inputs[Ranks];
    std::uint64_t scalars[Ranks];
#pragma GCC unroll 8
    for (int rank = 0; rank < Ranks; ++rank) {
      inputs[rank] = reduction.inputs[rank];
      scalars[rank] = scalar_of(reduction.scalars, rank);
    }

    Arithmetic arithmetic(Ranks);
    const std::size_t end = reduction.bytes - reduction.bytes % vector_bytes;
    const std::byte* const cold = reduction.cold_input;
    for (std::size_t at = 0; at != end; at += vector_bytes) {
      outputs.prefetch(cold, at);
      auto leaf = [&](int rank) { return Arithmetic::leaf(inputs[rank] + at, scalars[rank]); };
      outputs.write(at, arithmetic.finish(fold_fixed<Ranks>(leaf, arithmetic)));
    }
    return end;
  }

  /// Returns 0 if there is no loop for the reduction's number of ranks.
  template <int Ranks = 2>
  static std::size_t try_fixed(const Reduction& reduction) {
    if constexpr (Ranks <= most_fixed_ranks) {
      return reduction.ranks == Ranks ? reduce_fixed<Ranks>(reduction)
                                      : try_fixed<Ranks + 1>(reduction);
    }
    return 0;
  }

  /// Reduces the whole vectors if there is a loop for them, and returns where it ended.
  static std::size_t try_whole_vectors(const Reduction& reduction) {
#ifdef __AVX512BW__
    if constexpr (is_common && is_floating(Type) && size_of(Type) == 1) {
      if (__builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bf16")) {
        const std::size_t done = avx512_bf16::reduce_float8<Type, Operator>(reduction);
        if (done != 0) return done;
      }
    }
#endif
    return try_fixed(reduction);
  }

  /// Folds one vector of the block that starts with rank `first`, where `size` bytes are left.
  static auto fold_block(const Reduction& reduction, const Arithmetic& arithmetic, int first,
                         std::size_t at, std::size_t size) {
    const int ranks = reduction.ranks - first < block_ranks ? reduction.ranks - first : block_ranks;
    const std::byte* const* inputs = reduction.inputs + first;
    ShortInputs copies;
    if (size < vector_bytes) [[unlikely]] {
      copies.read(inputs, ranks, at, size);
      inputs = copies.inputs;
      at = 0;
    }
    auto leaf = [&](int rank) {
      return Arithmetic::leaf(inputs[rank] + at, scalar_of(reduction.scalars, first + rank));
    };
    return fold_up_to<block_ranks>(ranks, leaf, arithmetic);
  }

  /// Reduces the bytes from `at` on, however few, on any number of ranks.
  [[gnu::flatten, gnu::noinline]] static void reduce_any(const Reduction& reduction,
                                                         std::size_t at) {
    const Outputs outputs(reduction);
    Arithmetic arithmetic(reduction.ranks);
    const int blocks = (reduction.ranks + block_ranks - 1) / block_ranks;
    for (const std::size_t end = reduction.bytes; at < end; at += vector_bytes) {
      const std::size_t size = end - at;
      auto leaf = [&](int block) {
        return fold_block(reduction, arithmetic, block * block_ranks, at, size);
      };
      const Bytes result = arithmetic.finish(fold(blocks, leaf, arithmetic));
      if (size < vector_bytes) return write_short(outputs, at, size, result);
      outputs.write(at, result);
    }
  }

  static void reduce(const Reduction& reduction) {
    if constexpr (has_tiny_path) {
      const bool is_tiny = reduction.bytes != 0 && reduction.bytes < vector_bytes;
      if (is_tiny && reduction.ranks <= block_ranks) return reduce_tiny(reduction);
    }
    const std::size_t done = reduction.bytes < vector_bytes ? 0 : try_whole_vectors(reduction);
    if (done != reduction.bytes) reduce_any(reduction, done);
  }

  static void run(const Reduction& reduction) {
    if constexpr (Arithmetic::uses_floats) {
      const DefaultFloatMode mode;
      reduce(reduction);
    } else {
      reduce(reduction);
    }
  }
};

constexpr KernelTable make_table() {
  KernelTable table{};
  for (const DataType type : all_data_types) {
    for (const Op op : all_ops) {
      table[static_cast<std::size_t>(type)][static_cast<std::size_t>(op)] =
          dispatch(type, op, []<DataType Type, Op Operator>(ElementReducer<Type, Operator>) {
            return ReduceKernel{&Kernel<Type, Operator>::run};
          });
    }
  }
  return table;
}

template <DataType... Types>
constexpr ConversionTable make_conversions() {
  ConversionTable table{};
  ((table[static_cast<std::size_t>(Types)] = {Conversions<Types>::widen,
                                              Conversions<Types>::narrow}),
   ...);
  return table;
}

}  // namespace

constinit const KernelTable kernels = make_table();
constinit const ConversionTable conversions =
    make_conversions<DataType::float8_e4m3, DataType::float8_e5m2, DataType::float16,
                     DataType::bfloat16>();

}  // namespace allfold::numeric::ALLFOLD_SIMD

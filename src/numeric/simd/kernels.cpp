// The loops of the host's reductions.
#include <cstddef>
#include <cstdint>

#include "numeric/dispatch.hpp"
#include "numeric/float_mode.hpp"
#include "numeric/kernel_table.hpp"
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

[[gnu::noinline]] void write_short(const Reduction& job, std::size_t at, std::size_t size,
                                   Bytes result) {
  with_ends(size, [&](auto ends) {
    const Longs lanes = as<std::uint64_t>(result);
    ends.write(job.output + at, size, lanes);
    if (job.second_output != nullptr) ends.write(job.second_output + at, size, lanes);
  });
}

inline void write_whole(const Reduction& job, std::size_t at, Bytes result) {
  store(job.output + at, result);
  if (job.second_output != nullptr) store(job.second_output + at, result);
}

template <DataType Type, Op Operator>
struct Kernel {
  using Reducer = VectorReducer<Type, Operator>;

  /// The common reductions get a loop of their own for each number of ranks in one block.
  static constexpr bool is_common =
      Operator == Op::sum || (Operator == Op::avg && is_floating(Type));

  /// Reduces the whole vectors, and returns where they end.
  template <int Ranks>
  [[gnu::flatten]] static std::size_t reduce_fixed(const Reduction& shared) {
    // Local copies, which a store to the output cannot change.
    Reduction job = shared;
    const std::byte* inputs[Ranks];
#pragma GCC unroll 8
    for (int rank = 0; rank < Ranks; ++rank) inputs[rank] = job.inputs[rank];

    Reducer reducer(Ranks);
    std::size_t at = 0;
    for (; at + vector_bytes <= job.bytes; at += vector_bytes) {
      auto leaf = [&](int rank) { return Reducer::leaf(load<Bytes>(inputs[rank] + at), 0); };
      write_whole(job, at, reducer.finish(fold_fixed<Ranks>(leaf, reducer)));
    }
    return at;
  }

  /// Returns 0 if there is no loop for the job's number of ranks.
  template <int Ranks = 2>
  static std::size_t try_fixed(const Reduction& job) {
    if constexpr (is_common && Ranks <= block_ranks) {
      return job.ranks == Ranks ? reduce_fixed<Ranks>(job) : try_fixed<Ranks + 1>(job);
    }
    return 0;
  }

  /// Folds one vector of the block that starts with rank `first`, where `size` bytes are left.
  static auto fold_block(const Reduction& job, const Reducer& reducer, int first, std::size_t at,
                         std::size_t size) {
    const int ranks = job.ranks - first < block_ranks ? job.ranks - first : block_ranks;
    const std::byte* const* inputs = job.inputs + first;
    ShortInputs copies;
    if (size < vector_bytes) [[unlikely]] {
      copies.read(inputs, ranks, at, size);
      inputs = copies.inputs;
      at = 0;
    }
    auto leaf = [&](int rank) {
      return Reducer::leaf(load<Bytes>(inputs[rank] + at),
                           Operator == Op::premul_sum ? job.scalars[first + rank] : 0);
    };
    return fold_up_to<block_ranks>(ranks, leaf, reducer);
  }

  /// Reduces the bytes from `at` on, however few, on any number of ranks.
  [[gnu::flatten]] static void reduce_any(const Reduction& shared, std::size_t at) {
    Reduction job = shared;
    Reducer reducer(job.ranks);
    const int blocks = (job.ranks + block_ranks - 1) / block_ranks;
    for (; at < job.bytes; at += vector_bytes) {
      const std::size_t size = job.bytes - at;
      auto leaf = [&](int block) {
        return fold_block(job, reducer, block * block_ranks, at, size);
      };
      const Bytes result = reducer.finish(fold(blocks, leaf, reducer));
      if (size < vector_bytes) return write_short(shared, at, size, result);
      write_whole(job, at, result);
    }
  }

  static void reduce(const Reduction& job) {
    const std::size_t done = job.bytes < vector_bytes ? 0 : try_fixed(job);
    if (done != job.bytes) reduce_any(job, done);
  }

  static void run(const Reduction& job) {
    if constexpr (Reducer::uses_floats) {
      const DefaultFloatMode mode;
      reduce(job);
    } else {
      reduce(job);
    }
  }
};

constexpr KernelTable make_table() {
  KernelTable table{};
  for (const DataType type : all_data_types) {
    for (const Op op : all_ops) {
      table[static_cast<std::size_t>(type)][static_cast<std::size_t>(op)] =
          dispatch(type, op, []<DataType Type, Op Operator>(Reducer<Type, Operator>) {
            return ReduceKernel{&Kernel<Type, Operator>::run};
          });
    }
  }
  return table;
}

}  // namespace

constinit const KernelTable kernels = make_table();

}  // namespace allfold::numeric::ALLFOLD_SIMD

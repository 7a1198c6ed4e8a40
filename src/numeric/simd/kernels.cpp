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

/// Up to this many ranks, the tree is straight-line code and stays in registers.
constexpr int few_ranks = 8;

// One copy for all kernels: inlining these would double the time to compile.
[[gnu::noinline]] Bytes read_step(const std::byte* from, std::size_t size) {
  return load_partial(from, size);
}

[[gnu::noinline]] void write_step(const Reduction& job, std::size_t at, std::size_t size,
                                  Bytes result) {
  store_partial(job.output + at, size, result);
  if (job.second_output != nullptr) store_partial(job.second_output + at, size, result);
}

template <DataType Type, Op Operator>
struct Kernel {
  using Reducer = VectorReducer<Type, Operator>;

  /// Training's reductions get a loop for each number of ranks. The rest share one that branches.
  static constexpr bool is_hot =
      (Operator == Op::sum || Operator == Op::avg) &&
      (Type == DataType::float32 || Type == DataType::bfloat16 || Type == DataType::float16);

  static std::uint64_t scalar(const Reduction& job, int rank) {
    return Operator == Op::premul_sum ? job.scalars[rank] : 0;
  }

  /// Reduces bytes [0, end), whole vectors, on `Ranks` ranks; 0 stands for up to `few_ranks`.
  template <int Ranks>
  [[gnu::flatten]] static void reduce_vectors(const Reduction& shared, std::size_t end) {
    // Local copies, which a store to the output cannot change.
    const Reduction job = shared;
    constexpr int slots = Ranks == 0 ? few_ranks : Ranks;
    const std::byte* inputs[slots];
#pragma GCC unroll 8
    for (int rank = 0; rank < slots; ++rank) {
      inputs[rank] = rank < Ranks || rank < job.ranks ? job.inputs[rank] : nullptr;
    }
    const Reducer reducer(Ranks == 0 ? job.ranks : Ranks);

    for (std::size_t at = 0; at < end; at += vector_bytes) {
      const auto leaf = [&](int rank) {
        return Reducer::leaf(load<Bytes>(inputs[rank] + at), scalar(job, rank));
      };
      Bytes result;
      if constexpr (Ranks == 0) {
        result = reducer.finish(fold_up_to<few_ranks>(job.ranks, leaf, reducer));
      } else {
        result = reducer.finish(fold_fixed<Ranks>(leaf, reducer));
      }
      store(job.output + at, result);
      if (job.second_output != nullptr) store(job.second_output + at, result);
    }
  }

  template <int Ranks = 2>
  static void reduce_few(const Reduction& job, std::size_t end) {
    if constexpr (!is_hot) {
      reduce_vectors<0>(job, end);
    } else if (Ranks == few_ranks || job.ranks == Ranks) {
      reduce_vectors<Ranks>(job, end);
    } else if constexpr (Ranks < few_ranks) {
      reduce_few<Ranks + 1>(job, end);
    }
  }

  /// Reduces the bytes from `at` on, however few, on any number of ranks.
  [[gnu::flatten]] static void reduce_rest(const Reduction& job, std::size_t at) {
    const Reducer reducer(job.ranks);
    for (; at < job.bytes; at += vector_bytes) {
      const std::size_t size = job.bytes - at < vector_bytes ? job.bytes - at : vector_bytes;
      const auto leaf = [&](int rank) {
        const std::byte* from = job.inputs[rank] + at;
        const Bytes bytes = size == vector_bytes ? load<Bytes>(from) : read_step(from, size);
        return Reducer::leaf(bytes, scalar(job, rank));
      };
      write_step(job, at, size, reducer.finish(fold(job.ranks, leaf, reducer)));
    }
  }

  static void reduce(const Reduction& job) {
    const bool has_few = job.ranks >= 2 && job.ranks <= few_ranks;
    const std::size_t whole = has_few ? job.bytes / vector_bytes * vector_bytes : 0;
    if (whole != 0) reduce_few(job, whole);
    if (whole != job.bytes) reduce_rest(job, whole);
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

// A block's reduction of one node of the tree, whose sources and destination may each hold partial
// results (core/fold.hpp).
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/fold.hpp"
#include "gpu/device/reduce.cuh"

namespace allfold::gpu {

/// In shared memory, beside a `ReduceJob` that has its buffers.
struct FoldJob {
  protocol::FoldShape shape;
  bool makes_partials;
  /// By source.
  bool is_partial[protocol::max_ranks];
};

/// Four accumulators, which as partials are one vector.
struct Quad {
  static constexpr unsigned size = 4;

  float values[size];
};

template <DataType Type>
__device__ __forceinline__ Vector load_quad(const protocol::RankOperand& source, bool is_partial,
                                            unsigned quad) {
  if (size_of(Type) == 4 || is_partial) return reinterpret_cast<const Vector*>(source.data)[quad];
  if constexpr (size_of(Type) == 1) {
    return {reinterpret_cast<const std::uint32_t*>(source.data)[quad], 0, 0, 0};
  } else {
    const uint2 words = reinterpret_cast<const uint2*>(source.data)[quad];
    return {words.x, words.y, 0, 0};
  }
}

template <DataType Type>
__device__ __forceinline__ Quad widen_quad(Vector loaded) {
  constexpr int in_word = Pack<Type>::size;
  const std::uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
  Quad quad;
#pragma unroll
  for (unsigned i = 0; i < Quad::size; ++i)
    quad.values[i] = WordCodec<Type>::widen(words[i / in_word]).values[i % in_word];
  return quad;
}

template <DataType Type>
__device__ __forceinline__ void store_results(std::byte* to, unsigned quad, const Quad& results) {
  constexpr int in_word = Pack<Type>::size;
  struct alignas(Quad::size * size_of(Type)) QuadWords {
    std::uint32_t each[Quad::size / in_word];
  } words;
#pragma unroll
  for (unsigned word = 0; word < Quad::size / in_word; ++word) {
    Pack<Type> pack;
#pragma unroll
    for (int i = 0; i < in_word; ++i) pack.values[i] = results.values[word * in_word + i];
    words.each[word] = WordCodec<Type>::narrow(pack);
  }
  reinterpret_cast<QuadWords*>(to)[quad] = words;
}

/// A sum of up to `Most` aligned sources. They may lie across PCIe, so many loads are in flight.
template <DataType Type, int Most>
__device__ __forceinline__ void sum_quads(const ReduceJob& job, const FoldJob& fold,
                                          unsigned quads) {
  constexpr unsigned depth = register_ranks / Most;
  const int sources = fold.shape.sources;
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < quads; first += depth * block_threads) {
    Vector loaded[depth][Most];
#pragma unroll
    for (unsigned i = 0; i < depth * Most; ++i) {
      const unsigned quad = first + i / Most * block_threads;
      const bool is_there = quad < quads && static_cast<int>(i % Most) < sources;
      loaded[i / Most][i % Most] =
          is_there ? load_quad<Type>(job.operands[i % Most], fold.is_partial[i % Most], quad)
                   : Vector{};
    }
#pragma unroll
    for (unsigned i = 0; i < depth; ++i) {
      const unsigned quad = first + i * block_threads;
      if (quad >= quads) break;
      const auto leaf = [&](int source) {
        if (fold.is_partial[source]) return numeric::bits_as<Quad>(loaded[i][source]);
        Quad own = widen_quad<Type>(loaded[i][source]);
        if (fold.shape.op == Op::premul_sum) {
#pragma unroll
          for (float& value : own.values)
            value = numeric::multiply(value, numeric::decode_scalar<float>(fold.shape.scalar));
        }
        return own;
      };
      Quad sum = numeric::fold_up_to<Most>(sources, leaf, [](Quad left, const Quad& right) {
#pragma unroll
        for (unsigned j = 0; j < Quad::size; ++j)
          left.values[j] = numeric::add(left.values[j], right.values[j]);
        return left;
      });
      if (fold.makes_partials) {
        reinterpret_cast<Vector*>(job.outputs[0])[quad] = numeric::bits_as<Vector>(sum);
        continue;
      }
      if (fold.shape.op == Op::avg) {
#pragma unroll
        for (float& value : sum.values) value = numeric::divide(value, fold.shape.ranks);
      }
      store_results<Type>(job.outputs[0], quad, sum);
    }
  }
}

/// The elements from `start` on, for any number of sources at any alignment.
template <class R>
__device__ __forceinline__ void fold_elements(const ReduceJob& job, const FoldJob& fold,
                                              unsigned start) {
  using Storage = typename R::Storage;
  using Accumulator = typename R::Accumulator;
#pragma unroll 1
  for (unsigned i = start + threadIdx.x; i < fold.shape.count; i += block_threads) {
    const auto leaf = [&](int index) {
      const protocol::RankOperand& source = job.operands[index];
      return fold.is_partial[index]
                 ? reinterpret_cast<const Accumulator*>(source.data)[i]
                 : R::leaf(reinterpret_cast<const Storage*>(source.data)[i], fold.shape.scalar);
    };
    const Accumulator value = numeric::fold(fold.shape.sources, leaf, R{});
    if (fold.makes_partials) {
      reinterpret_cast<Accumulator*>(job.outputs[0])[i] = value;
    } else {
      reinterpret_cast<Storage*>(job.outputs[0])[i] = R::finish(value, fold.shape.ranks);
    }
  }
}

/// For a type and an operator whose partials are not like results. `aligned` says whether every
/// buffer starts on a vector.
inline __device__ __noinline__ void run_fold_job(const ReduceJob& job, const FoldJob& fold,
                                                 bool aligned) {
  const protocol::FoldShape& shape = fold.shape;
  unsigned quads = 0;
  if (aligned && shape.sources <= register_ranks && shape.op != Op::prod &&
      plan::is_common_reduction(shape.type, Op::sum)) {
    quads = shape.count / Quad::size;
    with_common_type(shape.type, [&]<DataType Type>(TypeTag<Type>) {
      if (shape.sources <= 2) return sum_quads<Type, 2>(job, fold, quads);
      if (shape.sources <= 4) return sum_quads<Type, 4>(job, fold, quads);
      sum_quads<Type, register_ranks>(job, fold, quads);
    });
  }
  if (quads * Quad::size == shape.count) return;
  const numeric::TypeAndOp canonical = numeric::canonical(shape.type, shape.op);
  with_reducer(static_cast<int>(canonical.type) * op_count + static_cast<int>(canonical.op),
               [&]<class R>(R) {
                 if constexpr (!partials_are_results(R::type, R::op))
                   fold_elements<R>(job, fold, quads * Quad::size);
               });
}

}  // namespace allfold::gpu

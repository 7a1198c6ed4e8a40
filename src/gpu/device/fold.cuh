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
__device__ __forceinline__ Vector load_quad(const std::byte* source, bool is_partial,
                                            unsigned quad) {
  if (size_of(Type) == 4 || is_partial) return reinterpret_cast<const Vector*>(source)[quad];
  if constexpr (size_of(Type) == 1) {
    return {reinterpret_cast<const std::uint32_t*>(source)[quad], 0, 0, 0};
  } else {
    const uint2 words = reinterpret_cast<const uint2*>(source)[quad];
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

__device__ __forceinline__ Quad add_quads(Quad left, const Quad& right) {
#pragma unroll
  for (unsigned i = 0; i < Quad::size; ++i)
    left.values[i] = numeric::add(left.values[i], right.values[i]);
  return left;
}

/// A leaf of a sum, from its widened input.
__device__ __forceinline__ Quad as_leaf(const FoldRule& rule, Quad input) {
  if (rule.op != Op::premul_sum) return input;
#pragma unroll
  for (float& value : input.values)
    value = numeric::multiply(value, numeric::decode_scalar<float>(rule.scalar));
  return input;
}

/// Stores a node's sum as partials or as results, in `to` and in `also_to` unless that is null.
__device__ __forceinline__ void store_sum(const FoldRule& rule, bool makes_partials, std::byte* to,
                                          std::byte* also_to, unsigned quad, Quad sum) {
  if (makes_partials) {
    reinterpret_cast<Vector*>(to)[quad] = numeric::bits_as<Vector>(sum);
    return;
  }
  if (rule.op == Op::avg) {
#pragma unroll
    for (float& value : sum.values) value = numeric::divide(value, rule.leaves);
  }
  with_common_type(rule.result_type, [&]<DataType Type>(TypeTag<Type>) {
    store_results<Type>(to, quad, sum);
    if (also_to != nullptr) store_results<Type>(also_to, quad, sum);
  });
}

/// What a partial is stored as.
template <class R>
using PartialOf =
    std::conditional_t<partial_type(R::type, R::op) == R::type, typename R::Storage, float>;

template <class R>
__device__ __forceinline__ typename R::Accumulator load_element(const FoldRule& rule,
                                                                const std::byte* from,
                                                                bool is_partial, unsigned index) {
  if (!is_partial)
    return R::leaf(reinterpret_cast<const typename R::Storage*>(from)[index], rule.scalar);
  const PartialOf<R> value = reinterpret_cast<const PartialOf<R>*>(from)[index];
  if constexpr (partial_type(R::type, R::op) == R::type) {
    return numeric::Format<R::type>::widen(value);
  } else {
    return value;
  }
}

/// For a result whose type is not its input's.
inline __device__ __noinline__ void store_converted(DataType type, std::byte* to, unsigned index,
                                                    float value) {
  with_common_type(type, [&]<DataType Type>(TypeTag<Type>) {
    using Format = numeric::Format<Type>;
    reinterpret_cast<typename Format::Storage*>(to)[index] = Format::narrow(value);
  });
}

template <class R>
__device__ __forceinline__ void store_element(const FoldRule& rule, bool is_partial, std::byte* to,
                                              unsigned index, typename R::Accumulator value) {
  if (R::op == Op::avg && !is_partial) value = numeric::divide(value, rule.leaves);
  if constexpr (accumulates_in_float32(R::type)) {
    if (is_partial && partial_type(R::type, R::op) != R::type) {
      reinterpret_cast<float*>(to)[index] = value;
      return;
    }
    if (!is_partial && rule.result_type != R::type)
      return store_converted(rule.result_type, to, index, value);
  }
  reinterpret_cast<typename R::Storage*>(to)[index] = numeric::Format<R::type>::narrow(value);
}

/// Whether a thread may take four accumulators at a time, and add them.
__device__ __forceinline__ bool sums_floats(const FoldRule& rule) {
  return accumulates_in_float32(rule.type) &&
         (rule.op == Op::sum || rule.op == Op::avg || rule.op == Op::premul_sum);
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
          is_there ? load_quad<Type>(job.operands[i % Most].data, fold.is_partial[i % Most], quad)
                   : Vector{};
    }
#pragma unroll
    for (unsigned i = 0; i < depth; ++i) {
      const unsigned quad = first + i * block_threads;
      if (quad >= quads) break;
      const auto leaf = [&](int source) {
        if (fold.is_partial[source]) return numeric::bits_as<Quad>(loaded[i][source]);
        return as_leaf(fold.shape.rule, widen_quad<Type>(loaded[i][source]));
      };
      store_sum(fold.shape.rule, fold.makes_partials, job.outputs[0], nullptr, quad,
                numeric::fold_up_to<Most>(sources, leaf, [](Quad left, const Quad& right) {
                  return add_quads(left, right);
                }));
    }
  }
}

/// The elements from `start` on, for any number of sources at any alignment.
template <class R>
__device__ __forceinline__ void fold_elements(const ReduceJob& job, const FoldJob& fold,
                                              unsigned start) {
  const FoldRule& rule = fold.shape.rule;
#pragma unroll 1
  for (unsigned i = start + threadIdx.x; i < fold.shape.count; i += block_threads) {
    const auto leaf = [&](int index) {
      return load_element<R>(rule, job.operands[index].data, fold.is_partial[index], i);
    };
    store_element<R>(rule, fold.makes_partials, job.outputs[0], i,
                     numeric::fold(fold.shape.sources, leaf, R{}));
  }
}

/// For a rule whose partials are not like its results. `aligned` says whether every
/// buffer starts on a vector.
inline __device__ __noinline__ void run_fold_job(const ReduceJob& job, const FoldJob& fold,
                                                 bool aligned) {
  const protocol::FoldShape& shape = fold.shape;
  unsigned quads = 0;
  if (aligned && shape.sources <= register_ranks && sums_floats(shape.rule)) {
    quads = shape.count / Quad::size;
    with_common_type(shape.rule.type, [&]<DataType Type>(TypeTag<Type>) {
      if (shape.sources <= 2) return sum_quads<Type, 2>(job, fold, quads);
      if (shape.sources <= 4) return sum_quads<Type, 4>(job, fold, quads);
      sum_quads<Type, register_ranks>(job, fold, quads);
    });
  }
  if (quads * Quad::size == shape.count) return;
  with_reducer(pair_of(numeric::canonical(shape.rule.type, shape.rule.op)), [&]<class R>(R) {
    if constexpr (accumulates_in_float32(R::type) || !partials_are_results(R::type, R::op))
      fold_elements<R>(job, fold, quads * Quad::size);
  });
}

}  // namespace allfold::gpu

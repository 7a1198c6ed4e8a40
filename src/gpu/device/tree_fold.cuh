// A block's reduction of a `TreeFold`.
#pragma once

#include "gpu/device/fold.cuh"
#include "gpu/device/protocol/tree_fold.hpp"

namespace allfold::gpu {

using protocol::TreeFold;

struct TreeJob {
  static constexpr int most_known = 64;

  TreeFold fold;
  /// For a fold that `copies`.
  ByteMove move;
  /// The first sources.
  TreeFold::Source known[most_known];
};

/// In shared memory, where it costs no registers.
__device__ __forceinline__ TreeJob& tree_job() {
  __shared__ TreeJob job;
  return job;
}

__device__ __forceinline__ TreeFold::Source source_of_tree(int index) {
  return index < TreeJob::most_known ? tree_job().known[index] : tree_job().fold.source(index);
}

/// Once in the kernel, since a GPU waits for code that it has yet to fetch.
inline __device__ __noinline__ void store_results_of_tree(unsigned quad, Quad sum) {
  const TreeFold& fold = tree_job().fold;
  store_sum(fold.rule, false, fold.to, fold.also_to, quad, sum);
}

__device__ __forceinline__ void store_sum_of_tree(unsigned quad, Quad sum) {
  const TreeFold& fold = tree_job().fold;
  if (!fold.makes_partials) return store_results_of_tree(quad, sum);
  reinterpret_cast<Vector*>(fold.to)[quad] = numeric::bits_as<Vector>(sum);
}

/// A sum of up to `Most` sources of one type, which are joined like leaves.
template <DataType Type, int Most>
__device__ __noinline__ void sum_like_leaves(unsigned quads) {
  constexpr unsigned depth = (size_of(Type) == 4 ? 1 : 2) * register_ranks / Most;
  const TreeFold& fold = tree_job().fold;
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < quads; first += depth * block_threads) {
    Vector loaded[depth][Most];
#pragma unroll
    for (unsigned i = 0; i < depth * Most; ++i) {
      const unsigned quad = first + i / Most * block_threads;
      const bool is_there = quad < quads && static_cast<int>(i % Most) < fold.sources;
      loaded[i / Most][i % Most] =
          is_there ? load_quad<Type>(tree_job().known[i % Most].data, false, quad)
                   : protocol::negative_zeros(Type);
    }
#pragma unroll
    for (unsigned i = 0; i < depth; ++i) {
      const unsigned quad = first + i * block_threads;
      if (quad >= quads) break;
      store_sum_of_tree(quad,
                        numeric::fold_fixed<Most>(
                            [&](int source) { return widen_quad<Type>(loaded[i][source]); },
                            [](Quad left, const Quad& right) { return add_quads(left, right); }));
    }
  }
}

/// Four elements of `Element`'s size, from an address that is aligned only for one.
template <class Element>
__device__ __forceinline__ Vector load_unaligned_quad(const std::byte* source, unsigned quad) {
  const Element* const own = reinterpret_cast<const Element*>(source) + quad * Quad::size;
  std::uint32_t words[Quad::size] = {};
#pragma unroll
  for (unsigned i = 0; i < Quad::size; ++i)
    words[i * sizeof(Element) / 4] |= std::uint32_t{own[i]} << i * sizeof(Element) % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

template <bool Aligned>
__device__ __forceinline__ Vector load_quad_of_width(const std::byte* source, unsigned width,
                                                     unsigned quad) {
  if constexpr (Aligned) {
    return width == 4   ? load_quad<DataType::float32>(source, false, quad)
           : width == 2 ? load_quad<DataType::float16>(source, false, quad)
                        : load_quad<DataType::float8_e5m2>(source, false, quad);
  } else {
    return width == 4   ? load_unaligned_quad<std::uint32_t>(source, quad)
           : width == 2 ? load_unaligned_quad<std::uint16_t>(source, quad)
                        : load_unaligned_quad<std::uint8_t>(source, quad);
  }
}

/// A sum of any sources. A few loads are in flight at a time, and the stack's top is in registers.
template <bool Aligned>
__device__ __noinline__ void sum_on_stack(unsigned quads) {
  constexpr int batch = Aligned ? 6 : 4;
  const TreeFold& fold = tree_job().fold;
#pragma unroll 1
  for (unsigned quad = threadIdx.x; quad < quads; quad += block_threads) {
    Quad stack[most_stacked];
    Quad top{};
    int below = -1;
#pragma unroll 1
    for (int first = 0; first < fold.sources; first += batch) {
      Vector loaded[batch];
      // Four bits for each source's merges, and one for whether it is partial.
      unsigned merges = 0;
      unsigned partials = 0;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i >= fold.sources) break;
        const TreeFold::Source source = source_of_tree(first + i);
        loaded[i] =
            load_quad_of_width<Aligned>(source.data, fold.widths.of_source(source.partial), quad);
        merges |= static_cast<unsigned>(source.merges) << 4 * i;
        partials |= (source.partial ? 1U : 0U) << i;
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i >= fold.sources) break;
        Quad value = numeric::bits_as<Quad>(loaded[i]);
        if ((partials >> i & 1U) == 0) {
          value = as_leaf(fold.rule,
                          with_common_type(fold.rule.type, [&]<DataType Type>(TypeTag<Type>) {
                            return widen_quad<Type>(loaded[i]);
                          }));
        }
        unsigned left = merges >> 4 * i & 0xFU;
        if (left == 0) {
          if (below >= 0) stack[below] = top;
          ++below;
        } else {
          value = add_quads(top, value);
#pragma unroll 1
          while (--left != 0) value = add_quads(stack[--below], value);
        }
        top = value;
      }
    }
    store_sum_of_tree(quad, top);
  }
}

/// The elements from `start` on, at any alignment.
inline __device__ __noinline__ void fold_elements_on_stack(unsigned start) {
  const TreeFold& fold = tree_job().fold;
  const FoldRule& rule = fold.rule;
  const numeric::TypeAndOp canonical = numeric::canonical(rule.type, rule.op);
  const int pair = pair_of(canonical);
  // The bitwise operators take any type as bytes.
  const unsigned count = fold.count * (size_of(canonical.type) == 1 ? fold.widths.input : 1);
#pragma unroll 1
  for (unsigned i = start + threadIdx.x; i < count; i += block_threads) {
    // The accumulators' bits, so that only the arithmetic exists once for each type and operator.
    std::uint64_t stack[most_stacked];
    int top = 0;
#pragma unroll 1
    for (int index = 0; index < fold.sources; ++index) {
      const TreeFold::Source source = source_of_tree(index);
      with_reducer(pair, [&]<class R>(R) {
        using Accumulator = typename R::Accumulator;
        Accumulator value = load_element<R>(rule, source.data, source.partial, i);
#pragma unroll 1
        for (int left = source.merges; left != 0; --left)
          value = R::combine(numeric::decode_scalar<Accumulator>(stack[--top]), value);
        stack[top++] = numeric::scalar_bits(value);
#pragma unroll 1
        for (int copy = 0; index + 1 == fold.sources && copy < (fold.also_to != nullptr ? 2 : 1);
             ++copy)
          store_element<R>(rule, fold.makes_partials, copy == 0 ? fold.to : fold.also_to, i, value);
      });
    }
  }
}

/// Whether `position`, an address or a distance, lies on four elements of `width` bytes.
__device__ __forceinline__ bool is_on_quad(std::uintptr_t position, unsigned width) {
  return (static_cast<unsigned>(position) & (Quad::size * width - 1)) == 0;
}

__device__ __forceinline__ std::uintptr_t address_of(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data);
}

__device__ __forceinline__ bool has_aligned_sources(const TreeFold& fold) {
  const bool has_partials = fold.partial || fold.listed != nullptr || fold.pushed != nullptr;
  return is_on_quad(address_of(fold.start) | fold.stride, fold.widths.of_source(has_partials)) &&
         is_on_quad(address_of(fold.pushed), fold.widths.input) && fold.row % sizeof(Vector) == 0 &&
         is_on_quad(fold.first, 1);
}

__device__ __forceinline__ bool has_aligned_outputs(const TreeFold& fold) {
  return is_on_quad(address_of(fold.to) | address_of(fold.also_to),
                    fold.widths.of_output(fold.makes_partials));
}

inline __device__ __noinline__ void run_tree_job() {
  const TreeFold& fold = tree_job().fold;
  if (fold.copies) return copy_moves(&tree_job().move, 1, tree_job().move.bytes);
  const FoldRule& rule = fold.rule;
  const unsigned quads =
      sums_floats(rule) && has_aligned_outputs(fold) ? fold.count / Quad::size : 0;
  if (!has_aligned_sources(fold)) {
    sum_on_stack<false>(quads);
  } else if (fold.listed == nullptr && fold.pushed == nullptr && fold.sources <= register_ranks &&
             (fold.partial || (fold.widths.input > 1 && rule.op != Op::premul_sum))) {
    with_wide_type(fold.partial ? DataType::float32 : rule.type, [&]<DataType Type>(TypeTag<Type>) {
      protocol::with_most_ranks(
          fold.sources, [&](auto most) { sum_like_leaves<Type, decltype(most)::value>(quads); });
    });
  } else {
    sum_on_stack<true>(quads);
  }
  if (quads * Quad::size != fold.count) fold_elements_on_stack(quads * Quad::size);
}

}  // namespace allfold::gpu

// A block's residual and RMSNorm over rows. The contract's tree over a row's squares is a perfect
// one once it is padded with zeros. So a thread folds the squares of a vector, a warp those of a
// *segment* of the row, and then the row's warps their segments. A call without a residual adds
// `negative_zeros`, as one does that has fewer inputs than the code has room for.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/norm_task.hpp"
#include "gpu/device/copy.cuh"
#include "gpu/device/norm_arithmetic.cuh"

namespace allfold::gpu {

using algorithms::given_scale;
using algorithms::has_spare_registers;
using algorithms::NormResults;
using protocol::negative_zeros;

inline constexpr unsigned block_warps = block_threads / warp_threads;
static_assert(block_warps == plan::norm_block_warps);
inline constexpr unsigned warp_bytes = warp_threads * sizeof(Vector);

/// A thread's place among those that share a row. A block takes `block_rows()` rows in a *turn*.
class RowThread {
 public:
  __device__ __forceinline__ explicit RowThread(unsigned warps_log2) : log2_(warps_log2) {}

  [[nodiscard]] __device__ unsigned block_rows() const { return block_warps >> log2_; }
  [[nodiscard]] __device__ unsigned row() const { return warp() >> log2_; }
  [[nodiscard]] __device__ unsigned row_warps() const { return 1U << log2_; }
  [[nodiscard]] __device__ unsigned row_warp() const { return warp() & (row_warps() - 1); }
  __device__ static unsigned lane() { return threadIdx.x % warp_threads; }

  /// The row's scale, from each thread's largest magnitude. It has a barrier.
  [[nodiscard]] __device__ __forceinline__ float scale(std::uint32_t largest) const {
    __shared__ std::uint32_t by_warp[block_warps];
    largest = warp_max(largest);
    if (lane() == 0) by_warp[warp()] = largest;
    __syncthreads();
    return numeric::row_scale(warp_max(by_warp[warp() ^ (lane() & (row_warps() - 1))]));
  }

 private:
  __device__ static unsigned warp() { return threadIdx.x / warp_threads; }

  unsigned log2_;
};

/// One turn for `RowLayout::is_in_registers`, which reads every byte once. A warp has one segment,
/// and each of its threads up to `steps` vectors of that.
template <DataType Type>
class RowInRegisters {
 public:
  static constexpr unsigned steps = plan::row_vectors;
  static_assert(steps == 4);

  /// The thread has row `row` of the buffers if it `has_row`. Successive turns need different
  /// `turn`s.
  __device__ __forceinline__ RowInRegisters(const FusedNorm& norm, algorithms::RowLayout layout,
                                            unsigned turn, std::size_t row, bool has_row)
      : norm_(norm),
        thread_(layout.warps_log2),
        pairs_(layout.pairs),
        offset_(thread_.row_warp() * segment_bytes() + thread_.lane() * sizeof(Vector)),
        left_(has_row ? min(int(row_bytes() - offset_), int(segment_bytes())) : 0),
        row_(row),
        at_(row * row_bytes() + offset_),
        segments_(segment_memory(turn)[thread_.row()].each) {}

  /// The vectors whose loads are in flight together: those of all steps, of a pair, or of one.
  template <int Most>
  struct Loads {
    static constexpr unsigned depth =
        has_spare_registers ? (Most == 2 ? steps : 2) : (Most == 8 ? 1 : 2);

    Vector inputs[depth][Most];
    Vector residual[depth];
  };

  /// Of `algorithms::NormRows`, from step `start` on.
  template <int Most, class Rows>
  __device__ __forceinline__ Loads<Most> load_steps(const Rows& rows, int start = 0) const {
    const std::size_t at = at_ + start * warp_bytes;
    Loads<Most> loads;
#pragma unroll
    for (int rank = 0; rank < Most; ++rank) {
      const bool is_rank = (Most > 2 && rank <= Most / 2) || rank == 0 || rank < rows.inputs;
      const std::byte* const from = rows.input(rank) + at;
#pragma unroll
      for (unsigned i = 0; i < loads.depth; ++i)
        loads.inputs[i][rank] = load(from + i * warp_bytes, is_rank && has(start + i));
    }
#pragma unroll
    for (unsigned i = 0; i < loads.depth; ++i) {
      loads.residual[i] =
          load(rows.residual + at + i * warp_bytes, norm_.has_residual && has(start + i));
    }
    return loads;
  }

  /// Makes the new residual of those steps, which go in front of any that it has.
  template <int Most>
  __device__ __forceinline__ void add(const Loads<Most>& loads) {
#pragma unroll
    for (unsigned i = 0; i < loads.depth; ++i) {
#pragma unroll
      for (unsigned j = steps - loads.depth + i; j > i; j -= loads.depth) {
        values_[j] = values_[j - loads.depth];
        squares_[j] = squares_[j - loads.depth];
      }
      values_[i] = narrow_sum<Type>(sum_of<Type>(loads.inputs[i]), loads.residual[i]);
      squares_[i] = squares_of<Type>(values_[i]);
    }
  }

  /// Both of those for all steps. A loop keeps the code short.
  template <int Most, class Rows>
  __device__ __forceinline__ void load_and_add(const Rows& rows) {
    constexpr int depth = Loads<Most>::depth;
#pragma unroll 1
    for (int start = depth == steps ? 0 : 2 * (pairs_ - 1) + (2 - depth); start >= 0;
         start -= depth)
      add(load_steps<Most>(rows, start));
  }

  /// Gives the segment's sum of squares to the row's other warps. It ends with a barrier.
  __device__ __forceinline__ void share_squares() {
#pragma unroll
    for (unsigned i = 0; i < steps; ++i)
      weights_[i] = load(norm_.weight + offset_ + i * warp_bytes, has(i));
    scale_ = given_scale(norm_);
    const float sum = segment_sum(squares_);
    // It also clears the places of warps that the row lacks.
    const unsigned lane = thread_.lane();
    if (lane < block_warps && (lane & (thread_.row_warps() - 1)) == thread_.row_warp())
      segments_[lane] = lane == thread_.row_warp() ? sum : 0;
    __syncthreads();
  }

  /// Stores the residual, or else the output that `normalize` has made of it.
  __device__ __forceinline__ void store(std::byte* to) const {
#pragma unroll
    for (unsigned i = 0; i < steps; ++i) {
      if (has(i)) store_global(to + at_ + i * warp_bytes, values_[i]);
    }
  }

  __device__ __forceinline__ void normalize() {
    const Segments all = *reinterpret_cast<const Segments*>(segments_);
    const float squares =
        numeric::fold_fixed<block_warps>([&](int i) { return all.each[i]; }, Plus{});
    const float factor = numeric::norm_factor(squares, norm_.row_length, norm_.eps);
#pragma unroll
    for (unsigned i = 0; i < steps; ++i) {
      if (i == 2 && pairs_ == 1) break;
      values_[i] = normalized<Type>(values_[i], factor, weights_[i], norm_.weight_offset);
    }
  }

  __device__ __forceinline__ void quantize() {
    if (norm_.quantization == Quantization::row_scales) {
      std::uint32_t largest = 0;
#pragma unroll
      for (unsigned i = 0; i < steps; ++i)
        largest = max(largest, has(i) ? largest_of<Type>(values_[i]) : 0);
      scale_ = thread_.scale(largest);
    }
    const float inverse_scale = numeric::reciprocal(scale_);
#pragma unroll
    for (Vector& value : values_) value = quantized<Type>(value, inverse_scale);
  }

  __device__ __forceinline__ void store_quantized(NormResults to) const {
    constexpr unsigned width = size_of(Type);
    if (to.row_scales != nullptr && offset_ == 0 && has(0)) to.row_scales[row_] = scale_;
#pragma unroll
    for (unsigned i = 0; i < steps; ++i) {
      if (has(i))
        store_global<sizeof(Vector) / width>(to.output + at_ / width + i * warp_bytes / width,
                                             values_[i]);
    }
  }

 private:
  struct alignas(sizeof(Vector)) Segments {
    float each[block_warps];
  };
  __device__ __forceinline__ static Segments* segment_memory(unsigned turn) {
    __shared__ Segments memory[2][block_warps];
    return memory[turn % 2];
  }

  [[nodiscard]] __device__ unsigned row_bytes() const { return norm_.row_length * size_of(Type); }
  [[nodiscard]] __device__ unsigned segment_bytes() const { return 2 * pairs_ * warp_bytes; }
  [[nodiscard]] __device__ bool has(unsigned step) const {
    return static_cast<int>(step * warp_bytes) < left_;
  }

  __device__ __forceinline__ static Vector load(const std::byte* from, bool is_there) {
    return is_there ? load_global(from) : negative_zeros(Type);
  }

  /// Neighbouring lanes first trade steps, so that one shuffle serves several.
  __device__ __forceinline__ static float segment_sum(const float (&squares)[steps]) {
    const auto join = [](float low, float high, unsigned distance) {
      const bool is_high = (RowThread::lane() & distance) != 0;
      return numeric::add(is_high ? high : low,
                          __shfl_xor_sync(~0U, is_high ? low : high, distance));
    };
    float sum = join(join(squares[0], squares[1], 1), join(squares[2], squares[3], 1), 2);
#pragma unroll
    for (const unsigned distance : {4, 8, 16, 1, 2})
      sum = numeric::add(sum, __shfl_xor_sync(~0U, sum, distance));
    return sum;
  }

  const FusedNorm& norm_;
  RowThread thread_;
  int pairs_;
  /// Where its first vector is in the row, and how far from there it may go.
  unsigned offset_;
  int left_;
  std::size_t row_;
  std::size_t at_;
  float* segments_;
  Vector values_[steps] = {}, weights_[steps];
  float squares_[steps] = {};
  float scale_;
};

/// With `one` turn there is also one output. An `overlapped` turn loads its rows ahead of the
/// stores of the turn before, if it has only two inputs, which leave the registers for that.
enum class Turns : std::uint8_t { one, several, overlapped };

/// For `algorithms::HookedRows` of up to `Most` inputs.
template <DataType Type, int Most, Turns Kind, class Hooked>
__device__ __forceinline__ void normalize_in_registers(const FusedNorm& norm,
                                                       algorithms::RowLayout layout,
                                                       const Hooked& work) {
  const auto& rows = work.rows;
  constexpr bool is_short = Kind == Turns::one;
  if (is_short) layout.pairs = plan::row_vectors / 2;
  const RowThread thread(layout.warps_log2);
  const auto for_each_output = [&](const auto& visit) ALLFOLD_INLINE {
    int output = 0;
#pragma unroll 1
    do {
      visit(rows.results(output));
    } while (!is_short && ++output < rows.outputs);
  };
  const auto row_in = [&](std::size_t turn) ALLFOLD_INLINE {
    const std::size_t index = turn * thread.block_rows() + thread.row();
    return RowInRegisters<Type>(norm, layout, turn, work.first + index, index < rows.count);
  };
  constexpr bool loads_ahead = Most == 2 && Kind == Turns::overlapped && has_spare_registers;
  typename RowInRegisters<Type>::template Loads<Most> ahead;
  if constexpr (loads_ahead) ahead = row_in(0).template load_steps<Most>(rows);
  std::size_t turn = 0;
#pragma unroll 1
  do {
    RowInRegisters<Type> row = row_in(turn++);
    loads_ahead ? row.add(ahead) : row.template load_and_add<Most>(rows);
    row.share_squares();
    if (loads_ahead && turn * thread.block_rows() < rows.count)
      ahead = row_in(turn).template load_steps<Most>(rows);
    work.has_read();
    if (norm.has_residual)
      for_each_output([&](const NormResults& to) ALLFOLD_INLINE { row.store(to.residual); });
    row.normalize();
    // A float8 output is never in place.
    if (norm.is_quantized()) {
      row.quantize();
      for_each_output([&](const NormResults& to) ALLFOLD_INLINE { row.store_quantized(to); });
    } else if (work.may_write()) {
      for_each_output([&](const NormResults& to) ALLFOLD_INLINE { row.store(to.output); });
    }
  } while (!is_short && turn * thread.block_rows() < rows.count);
}

/// `algorithms::NormRows` in shared memory.
struct NormJob {
  FusedNorm norm;
  std::size_t count;
  const std::byte* residual;
  int inputs, outputs;
  const std::byte* input[protocol::max_ranks];
  NormResults results[protocol::max_ranks];
};

__device__ __forceinline__ NormJob& shared_norm_job() {
  __shared__ NormJob job;
  return job;
}

template <DataType Type, int Most>
__device__ __noinline__ void run_rows_in_registers(algorithms::RowLayout layout) {
  const NormJob& job = shared_norm_job();
  const algorithms::NormRows rows{job.count,   job.residual,
                                  job.inputs,  [&](int i) { return job.input[i]; },
                                  job.outputs, [&](int i) { return job.results[i]; }};
  normalize_in_registers<Type, Most, Turns::several>(
      job.norm, layout, algorithms::HookedRows{rows, 0, [] {}, [] { return true; }});
}

/// The new residual's `bytes` at offset `at`, and zeros after them.
template <DataType Type>
__device__ __forceinline__ Vector gather_vector(const NormJob& job, std::size_t at, unsigned bytes,
                                                bool is_aligned) {
  const bool is_whole = is_aligned && bytes >= sizeof(Vector);
  Vector residual = negative_zeros(Type);
  if (job.norm.has_residual) residual = load_vector(job.residual + at, bytes);
  // An aligned run of inputs is a subtree.
  const auto subtree = [&](int run) ALLFOLD_INLINE {
    const int count = job.inputs - run * register_ranks;
    const std::byte* const* const from = &job.input[run * register_ranks];
    Vector inputs[register_ranks];
#pragma unroll
    for (int i = 0; i < register_ranks; ++i)
      inputs[i] = is_whole && i < count ? load_global(from[i] + at) : negative_zeros(Type);
#pragma unroll 1
    for (int i = 0; !is_whole && i < min(count, register_ranks); ++i) {
      const Vector loaded = load_vector(from[i] + at, bytes);
#pragma unroll
      for (int j = 0; j < register_ranks; ++j) inputs[j] = i == j ? loaded : inputs[j];
    }
    return wide_sum<Type>(inputs);
  };
  const int runs = (job.inputs + register_ranks - 1) / register_ranks;
  return narrow_sum<Type>(numeric::fold(runs, subtree, Plus{}).narrowed(), residual);
}

/// For rows of any length at any alignment, of which a segment is a vector from each of a warp's
/// threads. It goes through a row's inputs up to three times, and writes only in the last, so they
/// may be outputs too.
template <DataType Type>
__device__ __noinline__ void run_any_rows(RowThread thread, bool is_aligned) {
  enum Pass { squares, largest, results };
  constexpr unsigned most_segments = plan::longest_row_bytes / warp_bytes;
  constexpr unsigned lane_segments = most_segments / warp_threads;
  __shared__ float segment_memory[2][most_segments];
  const NormJob& job = shared_norm_job();
  const FusedNorm& norm = job.norm;
  const unsigned row_bytes = norm.row_length * size_of(Type);
  const unsigned segments = (row_bytes + warp_bytes - 1) / warp_bytes;
  const bool has_row_scales = norm.quantization == Quantization::row_scales;
  unsigned turn = 0;
#pragma unroll 1
  for (std::size_t first = 0; first < job.count; first += thread.block_rows(), ++turn) {
    const std::size_t row = first + thread.row();
    const unsigned end = row < job.count ? row_bytes : 0;
    float* const sums = &segment_memory[turn % 2][thread.row() * segments];
    float factor = 0;
    float scale = given_scale(norm);
    std::uint32_t magnitude = 0;
#pragma unroll 1
    for (int pass = squares; pass <= results; pass += has_row_scales ? 1 : 2) {
#pragma unroll 1
      for (unsigned segment = thread.row_warp(); segment < segments;
           segment += thread.row_warps()) {
        const unsigned offset = segment * warp_bytes + thread.lane() * sizeof(Vector);
        const unsigned bytes = min(end - min(offset, end), unsigned{sizeof(Vector)});
        const std::size_t at = row * row_bytes + offset;
        const Vector value =
            bytes != 0 ? gather_vector<Type>(job, at, bytes, is_aligned) : Vector{};
        if (pass == squares) {
          const float sum = warp_sum(squares_of<Type>(value));
          if (thread.lane() == 0) sums[segment] = sum;
        }
        if (pass == squares || bytes == 0) continue;
        const Vector weight = load_vector(norm.weight + offset, bytes);
        Vector output = normalized<Type>(value, factor, weight, norm.weight_offset);
        if (pass == largest) {
          magnitude = max(magnitude, largest_of<Type>(output, bytes / size_of(Type)));
          continue;
        }
        if (norm.is_quantized()) output = quantized<Type>(output, numeric::reciprocal(scale));
#pragma unroll 1
        for (int i = 0; i < job.outputs; ++i) {
          const NormResults to = job.results[i];
          if (norm.has_residual) store_vector(to.residual + at, bytes, value);
          store_vector(to.output + (norm.is_quantized() ? at / size_of(Type) : at),
                       norm.is_quantized() ? bytes / size_of(Type) : bytes, output);
          if (has_row_scales && offset == 0) to.row_scales[row] = scale;
        }
      }
      if (pass == largest) scale = thread.scale(magnitude);
      if (pass != squares) continue;
      __syncthreads();
      const auto segment_sum = [&](unsigned i) {
        const unsigned segment = thread.lane() * lane_segments + i;
        return segment < segments ? sums[segment] : 0.0F;
      };
      factor =
          numeric::norm_factor(warp_sum(numeric::fold_fixed<lane_segments>(segment_sum, Plus{})),
                               norm.row_length, norm.eps);
    }
  }
}

/// Lists `algorithms::NormRows` for `run_norm_job`, whose code exists once in the kernel. No thread
/// may still be in an earlier job. Returns whether the inputs' rows are aligned.
template <class Rows>
__device__ __forceinline__ bool list_norm_job(const FusedNorm& norm, const Rows& rows) {
  NormJob& job = shared_norm_job();
  const int thread = threadIdx.x;
  const int output = thread - protocol::max_ranks;
  bool is_aligned = norm.row_bytes() % sizeof(Vector) == 0;
  if (thread < rows.inputs) is_aligned &= low_bits(job.input[thread] = rows.input(thread)) == 0;
  if (output >= 0 && output < rows.outputs) job.results[output] = rows.results(output);
  if (thread == block_threads - 1) {
    job.norm = norm;
    job.count = rows.count;
    job.residual = rows.residual;
    job.inputs = rows.inputs;
    job.outputs = rows.outputs;
  }
  return __syncthreads_and(is_aligned) != 0;
}

__device__ __forceinline__ void run_any_norm_job(DataType type, algorithms::RowLayout layout,
                                                 bool is_aligned) {
  with_wide_type(type, [&]<DataType Type>(TypeTag<Type>) ALLFOLD_INLINE {
    run_any_rows<Type>(RowThread(layout.warps_log2), is_aligned);
  });
}

__device__ __forceinline__ void run_norm_job(DataType type, int inputs,
                                             algorithms::RowLayout layout, bool is_aligned) {
  if (!layout.is_in_registers) return run_any_norm_job(type, layout, is_aligned);
  with_wide_type(type, [&]<DataType Type>(TypeTag<Type>) ALLFOLD_INLINE {
    protocol::with_most_ranks(inputs, [&](auto most) ALLFOLD_INLINE {
      run_rows_in_registers<Type, decltype(most)::value>(layout);
    });
  });
}

}  // namespace allfold::gpu

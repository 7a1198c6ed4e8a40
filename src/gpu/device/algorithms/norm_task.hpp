// An all-reduce with RMSNorm, as kernels take it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/fused_norm.hpp"
#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/task.hpp"
#include "plan/gpu_rms_norm.hpp"

namespace allfold::algorithms {

/// Hopper's code has the registers to hold more at once. That of other GPUs would spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
inline constexpr bool has_spare_registers = true;
#else
inline constexpr bool has_spare_registers = false;
#endif

/// What a fused call writes besides its output. Each is null unless the call has it.
struct alignas(16) NormExtras {
  std::byte* residual;
  float* row_scales;
};

/// Where one rank gets its results.
struct NormResults {
  /// The same from `row` on.
  [[nodiscard]] constexpr NormResults from(const FusedNorm& norm, std::size_t row) const {
    return {output + row * norm.output_row_bytes(),
            norm.has_residual ? residual + row * norm.row_bytes() : nullptr,
            norm.quantization == Quantization::row_scales ? row_scales + row : nullptr};
  }

  std::byte* output;
  std::byte* residual;
  float* row_scales;
};

constexpr NormResults results_of(const FusedNorm& norm, std::byte* output) {
  return {output, norm.residual, norm.row_scales};
}

/// It is read only once the kernels ahead have ended.
ALLFOLD_HOST_DEVICE float given_scale(const FusedNorm& norm) {
  return norm.quantization == Quantization::scale_in_memory ? *norm.scale_address : norm.scale;
}

/// Visits the address and the bytes of all that is written for `rows` rows.
template <class Visit>
ALLFOLD_HOST_DEVICE void for_each_result(const FusedNorm& norm, NormResults results,
                                         std::size_t rows, const Visit& visit) {
  if (rows == 0) return;
  visit(results.output, rows * norm.output_row_bytes());
  if (norm.has_residual) visit(results.residual, rows * norm.row_bytes());
  if (norm.quantization == Quantization::row_scales)
    visit(reinterpret_cast<std::byte*>(results.row_scales), rows * sizeof(float));
}

/// A block's work: it sums `inputs` buffers of `count` rows, normalizes each row once, and writes
/// that to `outputs` ranks. `input(i)`, `results(i)` and `residual` point to the first row.
template <class InputAt, class ResultsAt>
struct NormRows {
  std::size_t count;
  const std::byte* residual;
  int inputs;
  InputAt input;
  int outputs;
  ResultsAt results;
};
template <class InputAt, class ResultsAt>
NormRows(std::size_t, const std::byte*, int, InputAt, int, ResultsAt)
    -> NormRows<InputAt, ResultsAt>;

/// The same for rows in registers, where the buffers are whole and the block has `count` rows from
/// `first` on. If those are a single turn's, the routine calls `has_read()` after a barrier that
/// follows its last load of an input. It then writes the output only if `may_write()`.
template <class Rows, class HasRead, class MayWrite>
struct HookedRows {
  Rows rows;
  std::size_t first;
  HasRead has_read;
  MayWrite may_write;
};
template <class Rows, class HasRead, class MayWrite>
HookedRows(Rows, std::size_t, HasRead, MayWrite) -> HookedRows<Rows, HasRead, MayWrite>;

/// How a rank's own buffers let its blocks go through rows.
struct RowLayout {
  /// Whether the rows are whole, aligned vectors, and fit in a block's registers.
  bool is_in_registers;
  /// A row has 2 to this power of a block's warps.
  std::uint8_t warps_log2;
  /// In registers, how many pairs of vectors a thread has of it.
  std::uint8_t pairs;
};

/// One rank's part in a call that one kernel runs.
struct NormTask {
  /// For whole rows: whether they are in registers, and the first attempt has no rounds.
  [[nodiscard]] constexpr bool is_direct() const {
    return layout.is_in_registers && (is_short || makes_offer);
  }

  /// Its `choice` is what the call takes without offers.
  GpuTask task;
  FusedNorm norm;
  /// As in `plan::FusedKernelPlan`. The channels that share a row swap results through `partials`.
  int row_channels, split_steps;
  std::uint64_t* partials;
  /// How whole rows are dealt out without offers.
  plan::RowShares shares;
  /// The first attempt's algorithm, with offers if there are any. In it the rank has the rows from
  /// `first_row` to `end_row`, and a channel `channel_rows` of them.
  Algorithm algorithm;
  std::size_t first_row, end_row, channel_rows;
  RowLayout layout;
  /// As in `plan::FusedKernelPlan`.
  bool is_short;
  bool makes_offer;
  /// As in `ZeroCopyTask`, but from the first row on.
  PeerBuffers buffers[plan::most_zero_copy_ranks];
  NormExtras extras[plan::most_zero_copy_ranks];
};

/// The epilogue of a block whose fused call has failed.
template <protocol::ThreadBlock T>
ALLFOLD_OUT_OF_LINE void give_up(T block, const NormTask& fused, int channel) {
  const FusedNorm& norm = fused.norm;
  Epilogue(block, fused.task, channel, fused.task.channels)
      .give_up([&](std::size_t part, std::size_t parts) {
        for_each_result(norm, results_of(norm, fused.task.output), norm.rows,
                        [&](std::byte* data, std::size_t bytes) {
                          fill_ones(block, data, bytes, part, parts);
                        });
      });
}

}  // namespace allfold::algorithms

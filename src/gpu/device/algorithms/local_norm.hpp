// Rows that a kernel normalizes without waiting for anyone: the second of two steps, or the whole
// call of ranks that share one launch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/norm_task.hpp"

namespace allfold::algorithms {

/// The launch's payload has the address of each input, and then the `NormResults` of each output,
/// from row `first` on.
struct LocalNorm {
  /// The rows, and not bytes, of block `index`, counted from `first`.
  [[nodiscard]] constexpr ByteRange share(std::size_t index) const {
    return ByteRange{0, rows}.clip({index * block_rows, block_rows});
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE NormResults results(const std::byte* payload,
                                                        int output) const {
    return reinterpret_cast<const NormResults*>(payload + inputs * sizeof payload)[output];
  }

  FusedNorm norm;
  std::size_t first;
  std::size_t rows;
  std::size_t block_rows;
  int inputs;
  int outputs;
  RowLayout layout;
  /// Null, or the progress of the rank whose all-reduce has made the one input.
  protocol::DeviceProgress* progress;
  protocol::LaunchCount count;
};

/// The `NormRows` of block `index`.
ALLFOLD_HOST_DEVICE auto rows_of(const LocalNorm& local, const std::byte* payload,
                                 std::size_t index) {
  const ByteRange own = local.share(index);
  const auto input = [&local, payload, own](int i) {
    return reinterpret_cast<const std::byte* const*>(payload)[i] +
           own.offset * local.norm.row_bytes();
  };
  const auto results = [&local, payload, own](int i) {
    return local.results(payload, i).from(local.norm, own.offset);
  };
  return NormRows{own.bytes, results(0).residual, local.inputs, input, local.outputs, results};
}

/// Follows the block's rows. If the all-reduce has failed, they are filled, and the last
/// batch also fills those of the batches before it.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void end_local_share(T& block, const LocalNorm& local, const std::byte* payload,
                                         std::size_t index, std::size_t blocks) {
  const FusedNorm& norm = local.norm;
  const bool is_last = local.first + local.rows == norm.rows;
  if (local.progress == nullptr || block.read(local.progress->failed) == 0) [[likely]] {
    if (index != 0 || block.thread() != 0) return;
    is_last ? protocol::count_replay(block, local.count)
            : block.add(local.progress->extra_batches, 1);
    return;
  }
  block.sync();
  const NormResults batch = local.results(payload, 0);
  const ByteRange own = local.share(index);
  for_each_result(norm, batch.from(norm, own.offset), own.bytes,
                  [&](std::byte* data, std::size_t bytes) { fill_ones(block, data, bytes, 0, 1); });
  for_each_result(norm, results_of(norm, batch.output - local.first * norm.output_row_bytes()),
                  is_last ? local.first : 0, [&](std::byte* data, std::size_t bytes) {
                    fill_ones(block, data, bytes, index, blocks);
                  });
}

}  // namespace allfold::algorithms

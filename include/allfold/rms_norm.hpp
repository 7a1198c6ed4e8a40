// The arguments of `Communicator::all_reduce_rms_norm`.
#pragma once

#include <cstddef>
#include <optional>
#include <variant>

#include "allfold/buffer.hpp"

namespace allfold {

/// What follows the sum in a fused call. Its buffers are on the communicator's device. `weight`,
/// `residual` and `scale` must hold the same values on every rank, since a rank may normalize a row
/// on behalf of the others. Each number is rounded to the nearest float32.
struct RmsNorm {
  static constexpr std::size_t longest_row = 65536;

  /// Its length is that of a row, and its type is the input's: float16, bfloat16 or float32.
  ConstBuffer weight{};
  double eps = 1e-6;
  /// Like the input. The sum is added to it in place, and the result is normalized.
  std::optional<Buffer> residual{};
  /// Added to each weight. Gemma takes 1.
  double weight_offset = 0;

  // A float8_e4m3 output takes one of these two.

  /// What the output is divided by: a number, or one float32 that is read when the call runs.
  std::variant<std::monostate, double, ConstBuffer> scale{};
  /// Gets a float32 for each row, by which that row was divided to fill the range of float8.
  std::optional<Buffer> row_scales{};
};

}  // namespace allfold

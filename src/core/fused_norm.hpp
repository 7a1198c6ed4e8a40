// The checked arguments of an all-reduce with RMSNorm, as plain data for the CPU and for kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "allfold/types.hpp"

namespace allfold {

/// Where a float8 output gets its scale. With `none`, the output has the input's type.
enum class Quantization : std::uint8_t { none, scale_given, scale_in_memory, row_scales };

struct FusedNorm {
  [[nodiscard]] constexpr bool is_quantized() const { return quantization != Quantization::none; }
  /// The bytes in a row of the input or the residual, and in one of the output.
  [[nodiscard]] constexpr std::uint32_t row_bytes() const {
    return row_length * (type == DataType::float32 ? 4 : 2);
  }
  [[nodiscard]] constexpr std::uint32_t output_row_bytes() const {
    return is_quantized() ? row_length : row_bytes();
  }

  const std::byte* weight;
  /// Each of these three is null unless the call uses it, and maybe if there are no rows.
  std::byte* residual;
  float* row_scales;
  const float* scale_address;
  std::size_t rows;
  std::uint32_t row_length;
  /// Neither of these two is -0.
  float eps;
  float weight_offset;
  float scale;
  /// The sum's, which is the input's too unless that is in parts.
  DataType type;
  Quantization quantization;
  bool has_residual;
};

}  // namespace allfold

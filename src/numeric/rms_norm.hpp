// The steps of the fused RMSNorm in docs/numerics.md, on host and device. Each operation is one
// correctly rounded float32 operation. On the host, they assume the default floating-point mode.
#pragma once

#include <cmath>
#include <cstdint>

#include "numeric/element.hpp"
#include "numeric/format.hpp"

namespace allfold::numeric {

ALLFOLD_HOST_DEVICE float quotient(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdiv_rn(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

ALLFOLD_HOST_DEVICE float reciprocal(float value) {
#ifdef __CUDA_ARCH__
  return __frcp_rn(value);
#else
  return 1 / value;
#endif
}

ALLFOLD_HOST_DEVICE float square_root(float value) {
#ifdef __CUDA_ARCH__
  return __fsqrt_rn(value);
#else
  return std::sqrt(value);
#endif
}

/// What a row is multiplied by. `squares` is the tree sum of its squares, in their order. No square
/// is negative, so zeros after the last one do not change that sum.
ALLFOLD_HOST_DEVICE float norm_factor(float squares, std::uint32_t row_length, float eps) {
  return reciprocal(square_root(add(quotient(squares, static_cast<float>(row_length)), eps)));
}

/// One element of the output, before it is narrowed to the input's type. An offset of 0 must be
/// added too, since it turns a weight of -0 into +0.
ALLFOLD_HOST_DEVICE float normalized(float value, float factor, float weight, float weight_offset) {
  return multiply(multiply(value, factor), add(weight, weight_offset));
}

/// As integers, these are ordered like the magnitudes, with every NaN above infinity.
ALLFOLD_HOST_DEVICE std::uint32_t magnitude_bits(float value) {
  return bits_as<std::uint32_t>(value) & ~float_sign;
}

/// A row's float8 scale. `largest` is the greatest `magnitude_bits` of its narrowed output.
ALLFOLD_HOST_DEVICE float row_scale(std::uint32_t largest) {
  constexpr float largest_float8 = 448;
  constexpr float least = 0x1p-126F;
  if (largest > float_infinity) return bits_as<float>(float_nan);
  const float scale = quotient(bits_as<float>(largest), largest_float8);
  return scale < least ? least : scale;
}

/// The float8 form of a narrowed output element. `inverse_scale` is the `reciprocal` of the scale.
ALLFOLD_HOST_DEVICE std::uint8_t quantized(float value, float inverse_scale) {
  return Format<DataType::float8_e4m3>::narrow(multiply(value, inverse_scale));
}

}  // namespace allfold::numeric

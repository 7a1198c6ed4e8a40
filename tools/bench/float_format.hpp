// Any binary floating-point type, in slow and plain arithmetic.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "allfold/types.hpp"

namespace allfold::bench {

class FloatFormat {
 public:
  explicit FloatFormat(DataType type)
      : type_(type),
        width_(8 * static_cast<int>(size_of(type))),
        fraction_bits_(fraction_bits(type)),
        bias_((1 << (width_ - fraction_bits_ - 2)) - 1) {}

  /// Normal numbers have exponents from `1 - bias()` to at least `bias()`.
  [[nodiscard]] int bias() const { return bias_; }

  /// Rounds a finite value to nearest even. float8 saturates; the others overflow to infinity.
  [[nodiscard]] std::uint64_t encode(long double value) const {
    const std::uint64_t sign = std::signbit(value) ? std::uint64_t{1} << (width_ - 1) : 0;
    if (value == 0) return sign;
    const int exponent = std::clamp(std::ilogb(value), 1 - bias_, bias_ + 1);
    const long double steps = std::rint(std::ldexp(std::abs(value), fraction_bits_ - exponent));
    // The leading bit, and a carry out of the fraction, both add to the exponent field.
    const long double code = std::ldexp(exponent + bias_ - 1.0L, fraction_bits_) + steps;
    return sign | static_cast<std::uint64_t>(std::min<long double>(code, overflow_code()));
  }

  /// The value of a finite number.
  [[nodiscard]] double decode(std::uint64_t bits) const {
    const std::uint64_t sign = std::uint64_t{1} << (width_ - 1);
    const std::uint64_t leading = std::uint64_t{1} << fraction_bits_;
    const int field = static_cast<int>((bits & ~sign) >> fraction_bits_);
    const auto steps = static_cast<double>(bits % leading + (field > 0 ? leading : 0));
    const double magnitude = std::ldexp(steps, std::max(field, 1) - bias_ - fraction_bits_);
    return (bits & sign) != 0 ? -magnitude : magnitude;
  }

 private:
  static int fraction_bits(DataType type) {
    switch (type) {
      case DataType::float8_e4m3: return 3;
      case DataType::float8_e5m2: return 2;
      case DataType::float16: return 10;
      case DataType::bfloat16: return 7;
      case DataType::float32: return 23;
      default: return 52;
    }
  }

  [[nodiscard]] std::uint64_t overflow_code() const {
    if (type_ == DataType::float8_e4m3) return 0x7E;
    if (type_ == DataType::float8_e5m2) return 0x7B;
    return std::uint64_t(2 * bias_ + 1) << fraction_bits_;
  }

  DataType type_;
  int width_;
  int fraction_bits_;
  int bias_;
};

}  // namespace allfold::bench

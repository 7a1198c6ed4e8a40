// A float's correctly rounded division by a count, without branches.
//
// A GPU's own division branches on its operands, several levels deep. In a kernel that has run out
// of convergence barriers, the code that nvcc 13.0 makes for those branches gives wrong results.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "numeric/format.hpp"

namespace allfold::numeric {

/// `count` is 1 to 4,096, and `estimate` is within a few units in the last place of its reciprocal.
/// Subnormal numbers must not be flushed to zero.
template <class Float>
ALLFOLD_HOST_DEVICE Float divide_without_branches(Float sum, int count, float estimate) {
  using Bits = std::conditional_t<sizeof(Float) == 8, std::uint64_t, std::uint32_t>;
  constexpr Bits least_normal = Bits{1} << unsigned{std::numeric_limits<Float>::digits - 1};
  const auto divisor = static_cast<Float>(count);
  const auto rough = static_cast<Float>(estimate);
  const Float reciprocal = std::fma(std::fma(-divisor, rough, Float{1}), rough, rough);

  // Both remainders are exact. A quotient lies too far from a midpoint for the reciprocal's error
  // to matter, unless it lies on one, which only a subnormal can.
  const Float guess = sum * reciprocal;
  const Float remainder = std::fma(-guess, divisor, sum);
  // An infinity's remainder is a NaN, and a correction would lose the sign of a zero.
  const Float nearest = std::fabs(remainder) > 0 ? std::fma(remainder, reciprocal, guess) : guess;

  const Float rest = std::fma(-std::fabs(nearest), divisor, std::fabs(sum));
  const Bits magnitude = bits_as<Bits>(std::fabs(nearest));
  // A subnormal's bits count units in the last place.
  const bool is_halfway = 2 * bits_as<Bits>(std::fabs(rest)) == static_cast<Bits>(count);
  const Bits step = is_halfway && magnitude < least_normal ? magnitude % 2 : 0;
  return bits_as<Float>(bits_as<Bits>(nearest) + (rest > 0 ? step : 0 - step));
}

}  // namespace allfold::numeric

// The division that GPUs use, against this machine's.
#include "numeric/division.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <random>
#include <vector>

namespace allfold::numeric {
namespace {

/// Random ones, subnormal ones, those that make halfway quotients, and the ends of the range.
template <class Float, class Bits>
std::vector<Float> sums_for(int count, std::mt19937_64& random) {
  using Limits = std::numeric_limits<Float>;
  std::vector<Float> sums{0, 1, Limits::min(), Limits::max(), Limits::infinity()};
  for (int turn = 0; turn < 24; ++turn) {
    const auto bits = static_cast<Bits>(random());
    const Bits units = bits >> (8 * sizeof(Bits) - Limits::digits + random() % Limits::digits);
    const Float midpoint = (static_cast<Float>(units) + Float{0.5}) * static_cast<Float>(count);
    sums.push_back(std::bit_cast<Float>(bits));
    sums.push_back(std::bit_cast<Float>(units));
    sums.push_back(midpoint * Limits::denorm_min());
  }
  return sums;
}

template <class Float, class Bits>
void check_every_count() {
  std::mt19937_64 random(sizeof(Float));  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int count = 1; count <= 4096; ++count) {
    for (const Float magnitude : sums_for<Float, Bits>(count, random)) {
      const Float sum = random() % 2 == 0 ? magnitude : -magnitude;
      const auto estimate = std::bit_cast<float>(static_cast<std::uint32_t>(
          std::bit_cast<std::uint32_t>(1 / static_cast<float>(count)) + random() % 5 - 2));
      const Float quotient = divide_without_branches(sum, count, estimate);
      if (std::isnan(sum) && std::isnan(quotient)) continue;
      ASSERT_EQ(std::bit_cast<Bits>(quotient), std::bit_cast<Bits>(sum / static_cast<Float>(count)))
          << std::hexfloat << sum << " / " << count;
    }
  }
}

TEST(Division, RoundsFloat32AsTheHardwareDoes) { check_every_count<float, std::uint32_t>(); }
TEST(Division, RoundsFloat64AsTheHardwareDoes) { check_every_count<double, std::uint64_t>(); }

}  // namespace
}  // namespace allfold::numeric

#include "numeric/order_free.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "numeric/reference.hpp"
#include "plan/gpu_topology.hpp"

namespace allfold::numeric::testing {
namespace {

using Column = std::vector<std::byte>;

Column sum_of(DataType type, std::vector<Column> inputs) {
  const std::size_t ranks = inputs.size();
  return reduce_by_element({type, Op::sum, std::move(inputs), std::vector<std::uint64_t>(ranks)});
}

/// From left to right, narrowing after each addition.
Column sum_hop_by_hop(DataType type, const std::vector<Column>& inputs) {
  Column sum = inputs[0];
  for (std::size_t rank = 1; rank < inputs.size(); ++rank) sum = sum_of(type, {sum, inputs[rank]});
  return sum;
}

TEST(OrderFreeSum, IsTheSameInEveryOrder) {
  std::mt19937_64 random(1);
  for (const DataType type : plan::nvls_types) {
    for (const int ranks : {2, 3, 4, 8, 64}) {
      OrderFreeSum sum(type, ranks);
      for (int turn = 0; turn < 20; ++turn) {
        std::ranges::shuffle(sum.inputs, random);
        ASSERT_EQ(sum_of(type, sum.inputs), sum.result) << name(type) << ", " << ranks;
        if (size_of(type) > 2) {
          ASSERT_EQ(sum_hop_by_hop(type, sum.inputs), sum.result) << name(type) << ", " << ranks;
        }
      }
    }
  }
}

TEST(OrderFreeSum, ShowsANarrowAccumulator) {
  for (const DataType type : {DataType::float16, DataType::bfloat16}) {
    for (const int ranks : {4, 8}) {
      const OrderFreeSum sum(type, ranks);
      EXPECT_NE(sum_hop_by_hop(type, sum.inputs), sum.result) << name(type) << ", " << ranks;
    }
  }
}

TEST(OrderFreeSum, HoldsEachSpecialCase) {
  const OrderFreeSum sum(DataType::bfloat16, 4);
  std::vector<std::uint16_t> bits(12);
  std::memcpy(bits.data(), sum.result.data(), bits.size() * sizeof bits[0]);
  // 8, 0, -0, 0, two subnormals, ties down and up, 259 rounded, an overflow, and two NaNs.
  EXPECT_EQ(bits, (std::vector<std::uint16_t>{0x4100, 0, 0x8000, 0, 4, 0x7F, 0x4380, 0x4382, 0x4382,
                                              0x7F80, 0x7FFF, 0x7FFF}));
}

}  // namespace
}  // namespace allfold::numeric::testing

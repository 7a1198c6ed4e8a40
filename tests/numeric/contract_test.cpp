// The worked examples of docs/numerics.md, and the rules that no reference can vouch for.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <string>

#include "allfold/error.hpp"
#include "allfold/narrow_float.hpp"
#include "numeric/cpu_reduce.hpp"
#include "numeric/reference.hpp"
#include "numeric/scalar.hpp"
#include "numeric/tree.hpp"

namespace allfold::numeric::testing {
namespace {

using enum DataType;

struct Example {
  DataType type;
  Op op;
  std::vector<std::uint64_t> inputs;
  std::uint64_t result;
};

std::uint64_t bits(float value) { return std::bit_cast<std::uint32_t>(value); }
std::uint64_t negative(std::uint64_t value) { return 0 - value; }

TEST(Contract, WorkedExamples) {
  constexpr std::uint64_t beyond_double = (std::uint64_t{1} << 53) + 1;
  const std::vector<Example> examples{
      {bfloat16, Op::sum, {0x4380, 0x3F80, 0x3F80}, 0x4381},
      {float16, Op::sum, {0x6800, 0x3C00, 0x3C00}, 0x6801},
      {float32, Op::sum, {bits(1e8F), bits(1), bits(-1e8F), bits(1)}, 0},
      {float8_e4m3, Op::sum, {0x7E, 0x7E, 0xFE}, 0x7E},
      {float8_e4m3, Op::sum, {0xFE, 0xFE}, 0xFE},
      {float8_e5m2, Op::sum, {0x7B, 0x7B}, 0x7B},
      {float8_e5m2, Op::sum, {0x7C, 0x3C}, 0x7C},
      {float8_e5m2, Op::sum, {0x7C, 0xFC}, 0x7F},
      {float16, Op::sum, {0x7BFF, 0x7BFF}, 0x7C00},
      {float16, Op::avg, {0x7BFF, 0x7BFF, 0x7BFF}, 0x7BFF},
      {float16, Op::avg, {1, 1, 1}, 1},
      {float32, Op::sum, {0x8000'0000, 0x8000'0000, 0x8000'0000}, 0x8000'0000},
      {float32, Op::min, {0, 0x8000'0000}, 0x8000'0000},
      {float32, Op::max, {0x8000'0000, 0}, 0},
      {float32, Op::min, {bits(1), 0xFF80'0001, bits(-1)}, 0x7FFF'FFFF},
      {float64, Op::max, {negative(1), 0}, negative(1) >> 1},
      {int32, Op::avg, {10, 20, 31}, 20},
      {int32, Op::avg, {negative(7), 0, 0}, negative(2)},
      {int8, Op::avg, {100, 100}, negative(28)},
      {int64, Op::avg, {beyond_double, beyond_double, beyond_double}, beyond_double},
      {uint16, Op::prod, {0xFFFF, 0xFFFF}, 1},
      {boolean, Op::sum, {0x80, 0x80}, 1},
      {boolean, Op::prod, {1, 2}, 1},
      {boolean, Op::bit_xor, {1, 2}, 0},
  };
  for (const Example& example : examples) {
    SCOPED_TRACE("example " + std::to_string(&example - examples.data()));
    Problem problem{example.type, example.op, {}};
    for (const std::uint64_t input : example.inputs) {
      problem.inputs.push_back(pack(example.type, {input}));
    }
    const Bytes expected = pack(example.type, {example.result});
    EXPECT_EQ(reduce_by_element(problem), expected);
    for (const InstructionSet set : cpu_instruction_sets()) {
      EXPECT_EQ(reduce_by_kernel(set, problem), expected) << name(set);
    }
  }
}

std::string format_leaf(int rank) { return std::to_string(rank); }
std::string format_sum(const std::string& a, const std::string& b) {
  return "(" + a + "+" + b + ")";
}

std::string format_tree(int first, int ranks) {
  if (ranks == 1) return format_leaf(first);
  const auto half = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks - 1)));
  return format_sum(format_tree(first, half), format_tree(first + half, ranks - half));
}

TEST(Contract, EveryFoldBuildsTheTree) {
  EXPECT_EQ(fold_fixed<6>(format_leaf, format_sum), "(((0+1)+(2+3))+(4+5))");
  EXPECT_EQ(fold_fixed<11>(format_leaf, format_sum), format_tree(0, 11));
  for (int ranks = 1; ranks <= 16; ++ranks) {
    EXPECT_EQ(fold_up_to<16>(ranks, format_leaf, format_sum), format_tree(0, ranks));
  }
  for (int ranks = 4096; ranks > 0; ranks -= 1 + ranks / 16) {
    EXPECT_EQ(fold(ranks, format_leaf, format_sum), format_tree(0, ranks));
  }
}

TEST(Scalars, HoldTheAccumulatorsBits) {
  EXPECT_EQ(encode_scalar(bfloat16, 0.1), bits(0.1F));
  EXPECT_EQ(encode_scalar(float64, 0.1), std::bit_cast<std::uint64_t>(0.1));
  EXPECT_EQ(encode_scalar(float16, std::int64_t{-3}), bits(-3));
  EXPECT_EQ(encode_scalar(int16, std::int64_t{-3}), 0xFFFDU);
  const std::uint8_t largest_e4m3 = 0x7E;
  EXPECT_EQ(load_scalar(float8_e4m3, &largest_e4m3), bits(448));
  EXPECT_EQ(load_scalar(int8, &largest_e4m3), 0x7EU);
}

TEST(NarrowFloats, RoundAsReductionsDo) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(BFloat16(257).bits, 0x4380);
  EXPECT_EQ(BFloat16(259).bits, 0x4382);
  EXPECT_EQ(BFloat16(std::bit_cast<float>(0xFF80'0001U)).bits, 0x7FFF);
  EXPECT_EQ(Float16(65520).bits, 0x7C00);
  EXPECT_EQ(Float8E4M3(-infinity).bits, 0xFE);
  EXPECT_EQ(Float8E5M2(1e9F).bits, 0x7B);
  EXPECT_EQ(static_cast<float>(Float8E5M2(-infinity)), -infinity);
  EXPECT_EQ(static_cast<float>(Float8E4M3(0x1.1p-10F)), 0x1p-9F);
  EXPECT_TRUE(std::isnan(static_cast<float>(Float8E4M3(std::nanf("")))));
}

TEST(NarrowFloats, RefuseBadArguments) {
  float value = 0;
  EXPECT_THROW(narrow(&value, &value, float32, 1), InvalidArgumentError);
  EXPECT_THROW(widen(nullptr, float16, &value, 1), InvalidArgumentError);
  EXPECT_NO_THROW(widen(nullptr, float16, nullptr, 0));
}

}  // namespace
}  // namespace allfold::numeric::testing

// The vector kernels against the scalar definition.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "numeric/cpu_reduce.hpp"
#include "numeric/reference.hpp"
#include "numeric/scalar.hpp"

namespace allfold::numeric::testing {
namespace {

std::string describe(const Problem& problem) {
  return (::testing::Message() << name(problem.type) << ' ' << name(problem.op) << ", "
                               << problem.inputs.size() << " ranks, " << problem.inputs[0].size()
                               << " bytes")
      .GetString();
}

class Kernels : public ::testing::TestWithParam<InstructionSet> {
 protected:
  void SetUp() override {
    const std::vector<InstructionSet> sets = cpu_instruction_sets();
    if (std::count(sets.begin(), sets.end(), GetParam()) == 0) GTEST_SKIP() << "not on this CPU";
  }

  static void expect_match(const Problem& problem) {
    const Bytes expected = reduce_by_element(problem);
    const Bytes actual = reduce_by_kernel(GetParam(), problem);
    EXPECT_TRUE(actual == expected)
        << describe(problem) << ": first difference at byte "
        << std::mismatch(actual.begin(), actual.end(), expected.begin()).first - actual.begin();
  }
};

INSTANTIATE_TEST_SUITE_P(, Kernels,
                         ::testing::Values(InstructionSet::portable, InstructionSet::avx2,
                                           InstructionSet::avx512, InstructionSet::neon),
                         [](const auto& test) { return std::string(name(test.param)); });

TEST_P(Kernels, MatchForEveryPairAndRankCount) {
  std::mt19937_64 random(1);
  for (const TypeAndOp pair : supported_pairs()) {
    for (const int ranks : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17}) {
      expect_match(random_problem(pair, ranks, 331, random));
    }
  }
}

TEST_P(Kernels, MatchOnManyRanks) {
  std::mt19937_64 random(2);
  for (const TypeAndOp pair : {TypeAndOp{DataType::float32, Op::sum},
                               {DataType::bfloat16, Op::avg},
                               {DataType::float8_e4m3, Op::avg},
                               {DataType::float64, Op::premul_sum},
                               {DataType::int8, Op::avg},
                               {DataType::uint32, Op::avg}}) {
    for (const int ranks : {63, 64, 65, 200, 1000, 4095, 4096}) {
      expect_match(random_problem(pair, ranks, 67, random));
    }
  }
}

TEST_P(Kernels, MatchOnEveryPairOfBytes) {
  std::vector<std::uint64_t> low(65536);
  std::iota(low.begin(), low.end(), 0);
  std::vector<std::uint64_t> high = low;
  for (std::uint64_t& value : high) value >>= 8;
  for (const DataType type : {DataType::float8_e4m3, DataType::float8_e5m2}) {
    for (const Op op : {Op::sum, Op::prod, Op::min, Op::max, Op::avg, Op::premul_sum}) {
      expect_match({type,
                    op,
                    {pack(type, low), pack(type, high)},
                    {encode_scalar(type, 0.3), encode_scalar(type, -1.7)}});
    }
  }
}

// Two ranks cannot show a sum that needs more bits than float16 has, or the order of additions.
TEST_P(Kernels, MatchOnEveryPairOfBytesAmongMoreRanks) {
  std::mt19937_64 random(8);
  for (const DataType type : {DataType::float8_e4m3, DataType::float8_e5m2}) {
    for (const Op op : {Op::sum, Op::avg}) {
      for (const int ranks : {3, 4}) {
        Problem problem = random_problem({type, op}, ranks, 65536, random);
        for (std::size_t at = 0; at < 65536; ++at) {
          problem.inputs[1][at] = static_cast<std::byte>(at);
          problem.inputs[2][at] = static_cast<std::byte>(at >> 8);
        }
        expect_match(problem);
      }
    }
  }
}

TEST_P(Kernels, SumEveryByteFromEachOfManyRanks) {
  std::vector<std::uint64_t> codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  for (const DataType type : {DataType::float8_e4m3, DataType::float8_e5m2}) {
    for (std::size_t ranks = 1; ranks <= 40; ++ranks)
      expect_match({type, Op::sum, std::vector<Bytes>(ranks, pack(type, codes))});
  }
}

// With one rank and an input of 1, the pre-multiplied sum narrows its scalar.
TEST_P(Kernels, NarrowAtAndAroundEveryTie) {
  for (const auto& [type, one] : {std::pair{DataType::float8_e4m3, 0x38U},
                                  {DataType::float8_e5m2, 0x3CU},
                                  {DataType::float16, 0x3C00U},
                                  {DataType::bfloat16, 0x3F80U}}) {
    Problem problem{type, Op::premul_sum, {pack(type, {one})}, {0}};
    for (std::uint32_t sign_and_exponent = 0; sign_and_exponent < 512; ++sign_and_exponent) {
      for (int tie_bit = 12; tie_bit < 24; ++tie_bit) {
        for (const std::uint32_t tie : {1U << tie_bit, 3U << tie_bit, 0U - (1U << tie_bit)}) {
          for (const std::uint32_t mantissa : {tie - 1, tie, tie + 1}) {
            problem.scalars[0] = sign_and_exponent << 23 | (mantissa & 0x7F'FFFF);
            expect_match(problem);
          }
        }
      }
    }
  }
}

TEST_P(Kernels, WidenEverySixteenBitPattern) {
  std::vector<std::uint64_t> patterns(65536);
  std::iota(patterns.begin(), patterns.end(), 0);
  for (const DataType type : {DataType::float16, DataType::bfloat16, DataType::int16}) {
    const Bytes all = pack(type, patterns);
    for (const Op op : {Op::sum, Op::min, Op::max}) expect_match({type, op, {all}});
    expect_match({type, Op::avg, {all, Bytes(all.size()), Bytes(all.size())}});
  }
}

/// One page between two that fault.
class GuardedPage {
 public:
  GuardedPage()
      : start_(static_cast<std::byte*>(
            mmap(nullptr, 3 * size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
    EXPECT_EQ(mprotect(start_ + size_, size_, PROT_READ | PROT_WRITE), 0);
  }
  ~GuardedPage() { munmap(start_, 3 * size_); }
  GuardedPage(const GuardedPage&) = delete;
  GuardedPage& operator=(const GuardedPage&) = delete;

  /// Copies `bytes` to one end of the page.
  std::byte* place(const Bytes& bytes, bool at_end) {
    std::byte* where = start_ + (at_end ? 2 * size_ - bytes.size() : size_);
    std::copy(bytes.begin(), bytes.end(), where);
    return where;
  }

 private:
  std::size_t size_ = sysconf(_SC_PAGESIZE);
  std::byte* start_;
};

TEST_P(Kernels, TouchNothingOutsideAndWorkInPlaceAtEverySize) {
  std::mt19937_64 random(3);
  std::vector<GuardedPage> pages(10);
  for (const TypeAndOp pair : supported_pairs()) {
    for (std::size_t count = 0; count * size_of(pair.type) <= 136; ++count) {
      const int ranks = 1 + static_cast<int>(random() % 9);
      const Problem problem = random_problem(pair, ranks, count, random);
      const Bytes expected = reduce_by_element(problem);
      for (const bool at_end : {false, true}) {
        std::vector<const std::byte*> inputs(ranks);
        for (int rank = 0; rank < ranks; ++rank) {
          inputs[rank] = pages[rank].place(problem.inputs[rank], at_end);
        }
        auto* output = const_cast<std::byte*>(inputs[random() % ranks]);
        std::byte* second = pages.back().place(Bytes(expected.size()), at_end);
        run_kernel(GetParam(), problem, inputs, output, second);
        ASSERT_TRUE(std::equal(expected.begin(), expected.end(), output) &&
                    std::equal(expected.begin(), expected.end(), second))
            << describe(problem);
      }
    }
  }
}

TEST_P(Kernels, NeedNoAlignment) {
  std::mt19937_64 random(4);
  for (const DataType type : {DataType::float8_e5m2, DataType::bfloat16, DataType::float64}) {
    const Problem problem = random_problem({type, Op::sum}, 2, 9001, random);
    const Bytes expected = reduce_by_element(problem);
    for (std::size_t offset = 0; offset < 64; ++offset) {
      Bytes shifted(offset + expected.size());
      std::byte* in_place = shifted.data() + offset;
      std::memcpy(in_place, problem.inputs[0].data(), expected.size());
      run_kernel(GetParam(), problem, {in_place, problem.inputs[1].data()}, in_place);
      ASSERT_EQ(std::memcmp(in_place, expected.data(), expected.size()), 0)
          << describe(problem) << ", offset " << offset;
    }
  }
}

}  // namespace
}  // namespace allfold::numeric::testing

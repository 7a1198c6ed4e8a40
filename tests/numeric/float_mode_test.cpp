// The caller's floating-point mode changes no result, and is left as it was.
#include <gtest/gtest.h>

#include <cfenv>
#include <cmath>
#include <cstring>

#include "allfold/narrow_float.hpp"
#include "numeric/cpu_reduce.hpp"
#include "numeric/float_mode.hpp"
#include "numeric/norm_reference.hpp"
#include "numeric/reference.hpp"
#include "numeric/scalar.hpp"

namespace allfold::numeric::testing {
namespace {

struct Mode {
  const char* name;
  void (*enter)();
};

void PrintTo(const Mode& mode, std::ostream* stream) { *stream << mode.name; }

const Mode modes[] = {
    {"upward", [] { std::fesetround(FE_UPWARD); }},
    {"downward", [] { std::fesetround(FE_DOWNWARD); }},
    {"toward_zero", [] { std::fesetround(FE_TOWARDZERO); }},
    {"trapping", [] { feenableexcept(FE_ALL_EXCEPT); }},
#if defined(__x86_64__)
    {"flush_to_zero", [] { set_float_mode(default_float_mode | 0x8000); }},
    {"subnormals_are_zero", [] { set_float_mode(default_float_mode | 0x40); }},
#elif defined(__aarch64__)
    {"flush_to_zero", [] { set_float_mode(1 << 24); }},
    {"default_nan", [] { set_float_mode(1 << 25); }},
    {"alternative_half", [] { set_float_mode(1 << 26); }},
#endif
};

class CallersMode : public ::testing::TestWithParam<Mode> {
 protected:
  template <class Work>
  static auto in_mode(const Work& work) {
    std::feclearexcept(FE_ALL_EXCEPT);
    GetParam().enter();
    const FloatMode before = float_mode();
    auto result = work();
    const FloatMode after = float_mode();
    std::fesetenv(FE_DFL_ENV);
    EXPECT_EQ(std::memcmp(&before, &after, sizeof before), 0);
    return result;
  }
};

TEST_P(CallersMode, ChangesNoKernel) {
  std::mt19937_64 random(5);
  for (const TypeAndOp pair : supported_pairs()) {
    const Problem problem = random_problem(pair, 3, 203, random);
    const Bytes expected = reduce_by_element(problem);
    for (const InstructionSet set : cpu_instruction_sets()) {
      EXPECT_TRUE(in_mode([&] { return reduce_by_kernel(set, problem); }) == expected)
          << name(set) << ' ' << name(pair.type) << ' ' << name(pair.op);
    }
  }
}

TEST_P(CallersMode, ChangesNoNorm) {
  std::mt19937_64 random(6);
  for (const DataType type : {DataType::bfloat16, DataType::float16, DataType::float32}) {
    for (const NormProblem& problem : random_norm_problems(type, 203, random)) {
      const NormResult expected = normalize_by_element(problem);
      for (const InstructionSet set : cpu_instruction_sets()) {
        EXPECT_TRUE(in_mode([&] { return normalize_by_kernel(set, problem); }) == expected)
            << name(set) << ' ' << name(type);
      }
    }
  }
}

TEST_P(CallersMode, ChangesNoScalar) {
  EXPECT_EQ(in_mode([] { return encode_scalar(DataType::float32, 0.1); }), 0x3DCC'CCCDU);
  EXPECT_EQ(in_mode([] { return encode_scalar(DataType::float32, 0x1.4p-149); }), 1U);
  EXPECT_EQ(in_mode([] { return encode_scalar(DataType::float32, std::int64_t{(1 << 24) + 1}); }),
            0x4B80'0000U);
}

TEST_P(CallersMode, ChangesNoConversion) {
  EXPECT_EQ(in_mode([] { return Float16(0x1.8p-24F).bits; }), 2);
  EXPECT_EQ(in_mode([] { return Float16(0x1.4p-24F).bits; }), 1);
  EXPECT_FALSE(std::signbit(in_mode([] { return static_cast<float>(Float8E4M3{}); })));
}

INSTANTIATE_TEST_SUITE_P(, CallersMode, ::testing::ValuesIn(modes),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace allfold::numeric::testing

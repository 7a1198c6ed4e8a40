// The vector kernels of RMSNorm against its scalar steps, which the GPU uses too.
#include <gtest/gtest.h>

#include "numeric/cpu_reduce.hpp"
#include "numeric/norm_reference.hpp"

namespace allfold::numeric::testing {
namespace {

// Each buffer is an allocation of its exact size, so AddressSanitizer sees any byte beyond it.
TEST(RowKernels, MatchTheScalarStepsForEveryVariantAndShortLength) {
  std::mt19937_64 random(7);
  for (const DataType type : {DataType::bfloat16, DataType::float16, DataType::float32}) {
    for (std::uint32_t length = 1; length < 300; length += length < 70 ? 1 : 19) {
      for (const NormProblem& problem : random_norm_problems(type, length, random)) {
        const NormResult expected = normalize_by_element(problem);
        for (const InstructionSet set : cpu_instruction_sets()) {
          ASSERT_TRUE(normalize_by_kernel(set, problem) == expected)
              << name(set) << ' ' << name(type) << ", length " << length << ", quantization "
              << static_cast<int>(problem.norm.quantization);
        }
      }
    }
  }
}

}  // namespace
}  // namespace allfold::numeric::testing

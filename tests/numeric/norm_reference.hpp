// Rows, and the two ways to normalize them: by the vector kernels, and one element at a time.
#pragma once

#include "core/fused_norm.hpp"
#include "numeric/reference.hpp"

namespace allfold::numeric::testing {

struct NormProblem {
  /// Its pointers are not set.
  FusedNorm norm;
  Bytes sums;
  Bytes weight;
  Bytes residual;
};

struct NormResult {
  Bytes output;
  Bytes residual;
  std::vector<std::uint32_t> row_scales;

  bool operator==(const NormResult&) const = default;
};

/// One for each quantization, with and without a residual. Each has an ordinary row, a row whose
/// squares are subnormal or zero, and a row with extremes.
std::vector<NormProblem> random_norm_problems(DataType type, std::uint32_t length,
                                              std::mt19937_64& random);

NormResult normalize_by_element(const NormProblem& problem);
NormResult normalize_by_kernel(InstructionSet set, const NormProblem& problem);

}  // namespace allfold::numeric::testing

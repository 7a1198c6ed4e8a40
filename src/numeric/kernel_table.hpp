// What each build of simd/kernels.cpp offers: plain data, so that reading it runs none of its code.
#pragma once

#include <array>

#include "allfold/types.hpp"
#include "numeric/cpu_reduce.hpp"

namespace allfold::numeric {

/// By type, then operator.
using KernelTable = std::array<std::array<ReduceKernel, all_ops.size()>, all_data_types.size()>;

// clang-format off
namespace portable { extern const KernelTable kernels; }
namespace avx2 { extern const KernelTable kernels; }
namespace avx512 { extern const KernelTable kernels; }
// clang-format on

}  // namespace allfold::numeric

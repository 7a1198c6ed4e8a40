// Faster loops for float8 on a CPU that has AVX-512's VBMI and BF16, which the AVX-512 kernels
// call.
#pragma once

#include <cstddef>

#include "numeric/cpu_reduce.hpp"

namespace allfold::numeric::avx512_bf16 {

/// Reduces the whole vectors of a sum or an average, and returns where they end. That is 0 if there
/// is no loop for so many ranks. It needs the default floating-point mode.
template <DataType Type, Op Operator>
std::size_t reduce_float8(const Reduction& reduction);

}  // namespace allfold::numeric::avx512_bf16

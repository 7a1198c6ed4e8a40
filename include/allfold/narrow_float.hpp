// Storage for the floating-point types that C++20 lacks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "allfold/export.hpp"
#include "allfold/types.hpp"

namespace allfold {

/// Converts `count` elements of a float8, float16 or bfloat16 `type` to float32, exactly.
ALLFOLD_API void widen(const void* from, DataType type, float* to, std::size_t count);

/// Converts `count` floats to a float8, float16 or bfloat16 `type` as reductions do: to nearest
/// even, with float8 saturating and every NaN canonical.
ALLFOLD_API void narrow(const float* from, void* to, DataType type, std::size_t count);

template <DataType Type>
struct NarrowFloat {
  using Bits = std::conditional_t<size_of(Type) == 1, std::uint8_t, std::uint16_t>;

  NarrowFloat() = default;
  explicit NarrowFloat(float value) { narrow(&value, &bits, Type, 1); }
  explicit operator float() const {
    float value = 0;
    widen(&bits, Type, &value, 1);
    return value;
  }

  Bits bits = 0;
};

using Float8E4M3 = NarrowFloat<DataType::float8_e4m3>;
using Float8E5M2 = NarrowFloat<DataType::float8_e5m2>;
using Float16 = NarrowFloat<DataType::float16>;
using BFloat16 = NarrowFloat<DataType::bfloat16>;

}  // namespace allfold

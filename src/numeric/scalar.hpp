// The pre-multiplied sum's scalar travels as the bits of the type's accumulator, in the low end
// of a 64-bit word: a float32, a float64, or an integer that wraps in the type's width.
#pragma once

#include <cstdint>

#include "core/call.hpp"

namespace allfold::numeric {

/// Rounds to nearest even, whatever the floating-point mode. `type` must be a floating one.
std::uint64_t encode_scalar(DataType type, double value);
std::uint64_t encode_scalar(DataType type, std::int64_t value);

/// Widens one element of `type` in host memory.
std::uint64_t load_scalar(DataType type, const void* element);

/// The call's scalar as it is now. If it has an address, that must be in host memory.
inline std::uint64_t scalar_of(const Call& call) {
  return call.scalar_address == nullptr ? call.scalar : load_scalar(call.type, call.scalar_address);
}

}  // namespace allfold::numeric

// Inputs and their right results, by arithmetic that shares no code with the library's.
#pragma once

#include <cstddef>
#include <vector>

#include "allfold/types.hpp"

namespace allfold::bench {

/// Buffers repeat a pattern of this many elements. It is short enough to stay in cache, and
/// prime, so that data that lands a chunk or a slice away from its place does not match.
inline constexpr std::size_t period = 4093;

/// A pattern for the reduction's result, then one for each rank's input, end to end.
using Patterns = std::vector<std::byte>;

/// Data whose result shows a wrong order or an early rounding, with the result that the numeric
/// contract demands. It has no NaN, infinity or subnormal, which could slow a peer down.
Patterns hard_patterns(DataType type, Op op, int ranks);

/// Small whole numbers in a floating type, whose sum is the same in any order.
Patterns order_free_patterns(DataType type, int ranks);

/// Floats drawn evenly from (-1, 1), with their exact sum rounded once.
Patterns plain_patterns(DataType type, int ranks);

}  // namespace allfold::bench

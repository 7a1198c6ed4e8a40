#pragma once

#include <cstddef>

namespace allfold::numeric {

/// How far ahead a loop asks for memory that is in no cache. The CPU's own prefetcher stops at the
/// end of each page, which costs such a loop a third of its speed.
inline constexpr std::size_t prefetch_distance = 2048;

}  // namespace allfold::numeric

#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>

namespace allfold {

/// The length of this machine's cache lines, which Linux reports alike for all its cores. Nothing
/// is laid out for lines of under 64 bytes, and a machine that does not say counts as having those.
inline std::size_t cache_line_bytes() {
  // Asked once, since a virtual machine traps every CPUID.
  static const std::size_t bytes = std::max(sysconf(_SC_LEVEL1_DCACHE_LINESIZE), 64L);
  return bytes;
}

}  // namespace allfold

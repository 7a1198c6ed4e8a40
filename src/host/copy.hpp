// Copies between a caller's buffer and staging memory.
#pragma once

#include <cstddef>
#include <cstring>

namespace allfold::host {

/// For a step of a buffer that is too long for the caches. It fetches ahead on both sides.
void copy_cold(std::byte* to, const std::byte* from, std::size_t bytes);

/// Copies `staging` to `to`, then `from` to `staging`, in one pass: both buffers' misses overlap.
void exchange_cold(std::byte* to, std::byte* staging, const std::byte* from, std::size_t bytes);

inline void copy_step(std::byte* to, const std::byte* from, std::size_t bytes, bool cold) {
  if (cold) return copy_cold(to, from, bytes);
  std::memcpy(to, from, bytes);
}

}  // namespace allfold::host

#include "host/copy.hpp"

#include "numeric/prefetch.hpp"
#include "plan/host_plan.hpp"

namespace allfold::host {

using numeric::prefetch_distance;
using plan::cache_line;

void copy_cold(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t at = 0;
  for (; at + cache_line <= bytes; at += cache_line) {
    __builtin_prefetch(from + at + prefetch_distance);
    __builtin_prefetch(to + at + prefetch_distance, 1);
    std::memcpy(to + at, from + at, cache_line);
  }
  std::memcpy(to + at, from + at, bytes - at);
}

void exchange_cold(std::byte* to, std::byte* staging, const std::byte* from, std::size_t bytes) {
  std::size_t at = 0;
  for (; at + cache_line <= bytes; at += cache_line) {
    __builtin_prefetch(from + at + prefetch_distance);
    __builtin_prefetch(to + at + prefetch_distance, 1);
    std::memcpy(to + at, staging + at, cache_line);
    std::memcpy(staging + at, from + at, cache_line);
  }
  std::memcpy(to + at, staging + at, bytes - at);
  std::memcpy(staging + at, from + at, bytes - at);
}

}  // namespace allfold::host

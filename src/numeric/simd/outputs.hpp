#pragma once

#include <cstddef>
#include <cstdint>

#include "numeric/cpu_reduce.hpp"
#include "numeric/simd/vector.hpp"

namespace allfold::numeric::ALLFOLD_SIMD {

/// Where a result goes. A local copy stays in registers, since no store can change it.
struct Outputs {
  explicit Outputs(const Reduction& reduction)
      : first(reduction.output), second(reduction.second_output) {}

  /// `cold` is the reduction's `cold_input`.
  [[gnu::always_inline]] void prefetch(const std::byte* cold, std::size_t at) const {
    if (cold == nullptr) return;
    __builtin_prefetch(cold + at + prefetch_distance);
    __builtin_prefetch(first + at + prefetch_distance, 1);
  }

  void write(std::size_t at, Bytes result) const {
    store(first + at, result);
    if (second != nullptr) store(second + at, result);
  }

  template <class Ends>
  void write_ends(Ends ends, std::size_t at, std::size_t size, Bytes result) const {
    ends.write(first + at, size, as<std::uint64_t>(result));
    if (second != nullptr) ends.write(second + at, size, as<std::uint64_t>(result));
  }

  std::byte* first;
  std::byte* second;
};

}  // namespace allfold::numeric::ALLFOLD_SIMD

// A call's serial number travels in its signature, so that a call which meets another of the same
// shape is a disagreement. Eager and captured calls are numbered apart: a replay repeats the number
// of its capture.
#pragma once

#include <cstdint>

#include "core/signature.hpp"

namespace allfold::protocol {

struct Serial {
  static constexpr Serial make(std::uint64_t number, bool captured) {
    return {static_cast<std::uint32_t>(number << 1U | (captured ? 1U : 0U))};
  }

  [[nodiscard]] constexpr std::uint32_t number() const { return bits >> 1U; }
  [[nodiscard]] constexpr bool is_captured() const { return (bits & 1U) != 0; }
  /// Mixes it into a signature, or takes it out again. The kind, type and operator stay readable.
  [[nodiscard]] constexpr Signature toggled(const Signature& signature) const {
    return {signature.word ^ std::uint64_t{bits} << 32U, signature.count};
  }

  std::uint32_t bits;
};

}  // namespace allfold::protocol

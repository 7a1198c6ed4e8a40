#pragma once

#include <concepts>
#include <cstdint>
#include <variant>

#include "allfold/types.hpp"

namespace allfold {

/// An operator and, for the pre-multiplied sum, this rank's scalar. An `Op` converts to it.
class ReduceOp {
 public:
  /// Nothing, a real number, an integer, or the address of one element of the call's type.
  using Scalar = std::variant<std::monostate, double, std::int64_t, const void*>;

  constexpr ReduceOp(Op op = Op::sum) : op_(op) {}

  /// Multiplies this rank's input by `scalar`, rounded to the accumulator's type, then sums.
  /// Integer data needs a whole number.
  static constexpr ReduceOp premul_sum(double scalar) { return ReduceOp{Scalar{scalar}}; }
  static constexpr ReduceOp premul_sum(std::integral auto scalar) {
    return ReduceOp{Scalar{static_cast<std::int64_t>(scalar)}};
  }
  /// The same with a scalar of the call's type that lives on the communicator's device and is
  /// read when the collective runs.
  static constexpr ReduceOp premul_sum_at(const void* scalar) { return ReduceOp{Scalar{scalar}}; }

  [[nodiscard]] constexpr Op op() const { return op_; }
  [[nodiscard]] constexpr const Scalar& scalar() const { return scalar_; }

 private:
  constexpr explicit ReduceOp(Scalar scalar) : op_(Op::premul_sum), scalar_(scalar) {}

  Op op_;
  Scalar scalar_;
};

}  // namespace allfold

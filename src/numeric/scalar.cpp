#include "numeric/scalar.hpp"

#include <cstring>

#include "numeric/dispatch.hpp"
#include "numeric/element.hpp"
#include "numeric/float_mode.hpp"

namespace allfold::numeric {
namespace {

/// `visitor(Format<type>{})`, where signed integers count as unsigned ones.
template <class Visitor>
std::uint64_t with_format(DataType type, const Visitor& visitor) {
  const DefaultFloatMode mode;
  // Through memory, so that the arithmetic cannot move past the return to the caller's mode.
  const volatile std::uint64_t bits = dispatch(
      type, Op::premul_sum, [&]<DataType Type, Op Operator>(ElementReducer<Type, Operator>) {
        if constexpr (Operator == Op::premul_sum) return visitor(Format<Type>{});
        return std::uint64_t{0};
      });
  return bits;
}

template <class Number>
std::uint64_t encode(DataType type, const volatile Number& value) {
  return with_format(
      type, [&]<class F>(F) { return scalar_bits(static_cast<typename F::Accumulator>(value)); });
}

}  // namespace

std::uint64_t encode_scalar(DataType type, double value) { return encode(type, value); }

std::uint64_t encode_scalar(DataType type, std::int64_t value) { return encode(type, value); }

std::uint64_t load_scalar(DataType type, const void* element) {
  return with_format(type, [&]<class F>(F) {
    typename F::Storage stored;
    std::memcpy(&stored, element, sizeof stored);
    return scalar_bits(F::widen(stored));
  });
}

}  // namespace allfold::numeric

// From a run-time type and operator to a `ElementReducer`, with as few instantiations as give every
// result.
#pragma once

#include <cstddef>
#include <utility>

#include "allfold/types.hpp"
#include "numeric/element.hpp"

namespace allfold::numeric {

struct TypeAndOp {
  DataType type;
  Op op;

  constexpr bool operator==(const TypeAndOp&) const = default;
};

constexpr DataType unsigned_type(std::size_t bytes) {
  switch (bytes) {
    case 1: return DataType::uint8;
    case 2: return DataType::uint16;
    case 4: return DataType::uint32;
    default: return DataType::uint64;
  }
}

/// The pair that stands for all those that turn the same bytes into the same bytes. Bitwise
/// operators on integers all become uint8, so measure a reduction in bytes, not elements.
constexpr TypeAndOp canonical(DataType type, Op op) {
  if (is_floating(type)) return {type, op};
  if (type == DataType::boolean) {
    if (op == Op::sum || op == Op::max) return {type, Op::bit_or};
    return {type, op == Op::prod || op == Op::min ? Op::bit_and : op};
  }
  switch (op) {
    case Op::min:
    case Op::max:
    case Op::avg: return {type, op};
    case Op::sum:
    case Op::prod:
    case Op::premul_sum: return {unsigned_type(size_of(type)), op};
    default: return {DataType::uint8, op};
  }
}

namespace detail {

template <std::size_t Index, class Visitor, class Result>
constexpr void visit_if_equal(TypeAndOp wanted, const Visitor& visitor, Result& result) {
  constexpr TypeAndOp pair{all_data_types[Index / all_ops.size()], all_ops[Index % all_ops.size()]};
  if constexpr (supports(pair.type, pair.op) && canonical(pair.type, pair.op) == pair) {
    if (wanted.type == pair.type && wanted.op == pair.op) {
      result = visitor(ElementReducer<pair.type, pair.op>{});
    }
  }
}

template <class Visitor, std::size_t... Index>
constexpr auto visit_equal(TypeAndOp wanted, const Visitor& visitor,
                           std::index_sequence<Index...>) {
  decltype(visitor(ElementReducer<DataType::float32, Op::sum>{})) result{};
  (visit_if_equal<Index>(wanted, visitor, result), ...);
  return result;
}

}  // namespace detail

/// Returns `visitor(ElementReducer<...>{})` for the canonical pair, of which there are 78, or a
/// null result for an unsupported one. It searches, so use it to fill a table.
template <class Visitor>
constexpr auto dispatch(DataType type, Op op, const Visitor& visitor) {
  return detail::visit_equal(canonical(type, op), visitor,
                             std::make_index_sequence<all_data_types.size() * all_ops.size()>{});
}

}  // namespace allfold::numeric

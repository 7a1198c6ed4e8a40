// NCCL's types and operators as Allfold's.
#pragma once

#include <array>

#include "comm.hpp"

namespace allfold::nccl {

inline DataType to_type(ncclDataType_t type) {
  static constexpr std::array<DataType, ncclNumTypes> types{
      DataType::int8,    DataType::uint8,    DataType::int32,       DataType::uint32,
      DataType::int64,   DataType::uint64,   DataType::float16,     DataType::float32,
      DataType::float64, DataType::bfloat16, DataType::float8_e4m3, DataType::float8_e5m2};
  if (type < 0 || type >= ncclNumTypes) refuse("type has the unknown value ", int{type});
  return types[type];
}

ReduceOp find_premul_sum(ncclRedOp_t op, DataType type, const Comm& comm);

inline ReduceOp to_op(ncclRedOp_t op, DataType type, const Comm& comm) {
  static constexpr std::array<Op, ncclNumOps> ops{Op::sum, Op::prod, Op::max, Op::min, Op::avg};
  return op >= 0 && op < ncclNumOps ? ReduceOp{ops[op]} : find_premul_sum(op, type, comm);
}

}  // namespace allfold::nccl

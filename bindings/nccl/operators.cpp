// Pre-multiplied sums.
#include "operators.hpp"

#include <bit>
#include <cstring>

#include "entry.hpp"

namespace allfold::nccl {
namespace {

template <class T>
T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

/// A plain conversion would give zero for a subnormal if the caller has them flushed.
double exactly(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7F80'0000U) != 0) return value;
  const double magnitude = (bits & 0x7F'FFFFU) * 0x1p-149;
  return bits >> 31U != 0 ? -magnitude : magnitude;
}

ReduceOp read_scalar(const void* scalar, DataType type) {
  switch (type) {
    case DataType::int8: return ReduceOp::premul_sum(load<std::int8_t>(scalar));
    case DataType::uint8: return ReduceOp::premul_sum(load<std::uint8_t>(scalar));
    case DataType::int32: return ReduceOp::premul_sum(load<std::int32_t>(scalar));
    case DataType::uint32: return ReduceOp::premul_sum(load<std::uint32_t>(scalar));
    case DataType::int64:
    case DataType::uint64: return ReduceOp::premul_sum(load<std::int64_t>(scalar));
    case DataType::float32: return ReduceOp::premul_sum(exactly(load<float>(scalar)));
    case DataType::float64: return ReduceOp::premul_sum(load<double>(scalar));
    default: {
      float wide = 0;
      widen(scalar, type, &wide, 1);
      return ReduceOp::premul_sum(exactly(wide));
    }
  }
}

/// Counted over the whole process, so that another communicator's operator is refused.
ncclRedOp_t unused_op(const Comm& comm) {
  static std::atomic<std::uint64_t> made{0};
  for (;;) {
    const auto op = static_cast<ncclRedOp_t>(ncclNumOps + made++ % (ncclMaxRedOp - ncclNumOps));
    if (!comm.operators.find(op)) return op;
  }
}

[[noreturn]] void refuse_op(ncclRedOp_t op) {
  refuse("op is ", int{op}, ", which is not a pre-multiplied sum of this communicator");
}

}  // namespace

ReduceOp find_premul_sum(ncclRedOp_t op, DataType type, const Comm& comm) {
  const std::optional<PreMulSum> found = comm.operators.find(op);
  if (!found) refuse_op(op);
  if (found->type != type)
    refuse("op was made for ", name(found->type), ", but type is ", name(type));
  return found->op;
}

}  // namespace allfold::nccl

using namespace allfold::nccl;

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return guarded(__func__, [&] {
    const CommPtr owner = find(comm);
    owner->joined();
    required("op", op);
    if (scalar == nullptr) refuse("scalar is null");
    if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate)
      refuse("residence has the unknown value ", int{residence});
    const allfold::DataType element = to_type(type);
    const allfold::ReduceOp sum = residence == ncclScalarDevice
                                      ? allfold::ReduceOp::premul_sum_at(scalar)
                                      : read_scalar(scalar, element);
    *op = unused_op(*owner);
    owner->operators.insert(*op, {element, sum});
  });
}
ALLFOLD_PROFILING_NAME(ncclRedOpCreatePreMulSum);

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (!find(comm)->operators.erase(op)) refuse_op(op);
  });
}
ALLFOLD_PROFILING_NAME(ncclRedOpDestroy);

#include "staging.hpp"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <cstring>

#include "errors.hpp"

namespace allfold::pytorch {
namespace {

std::optional<DataType> type_of(const at::Tensor& tensor) {
  switch (c10::toRealValueType(tensor.scalar_type())) {
    case at::kBool: return DataType::boolean;
    case at::kChar: return DataType::int8;
    case at::kByte: return DataType::uint8;
    case at::kShort: return DataType::int16;
    case at::kUInt16: return DataType::uint16;
    case at::kInt: return DataType::int32;
    case at::kUInt32: return DataType::uint32;
    case at::kLong: return DataType::int64;
    case at::kUInt64: return DataType::uint64;
    case at::kFloat8_e4m3fn: return DataType::float8_e4m3;
    case at::kFloat8_e5m2: return DataType::float8_e5m2;
    case at::kHalf: return DataType::float16;
    case at::kBFloat16: return DataType::bfloat16;
    case at::kFloat: return DataType::float32;
    case at::kDouble: return DataType::float64;
    default: return std::nullopt;
  }
}

DataType carrier_of(const at::Tensor& tensor) { return type_of(tensor).value_or(DataType::uint8); }

/// Whether its memory holds its values, in order.
bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

bool is_aligned(const at::Tensor& tensor) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
  return address % size_of(carrier_of(tensor)) == 0;
}

std::size_t storage_needed(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return 0;
  if (tensor.is_contiguous()) return (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

bool lie_end_to_end(at::TensorList tensors) {
  if (tensors.size() == 1) return is_plain(tensors[0]);
  std::int64_t next = tensors[0].storage_offset();
  for (const at::Tensor& tensor : tensors) {
    if (!is_plain(tensor) || !tensor.is_alias_of(tensors[0]) || tensor.storage_offset() != next ||
        tensor.numel() == 0)
      return false;
    next += tensor.numel();
  }
  return true;
}

enum class CopyDirection : bool { to_flat, from_flat };

void copy_pieces(const at::Tensor& flat, at::TensorList tensors, CopyDirection direction) {
  // A collective is invisible to autograd, and its results may be inference tensors.
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const bool to_flat = direction == CopyDirection::to_flat;
  std::int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    if (flat.is_cpu() && tensor.is_cpu() && is_plain(tensor)) {
      void* piece = static_cast<std::byte*>(flat.data_ptr()) + offset * flat.itemsize();
      std::memcpy(to_flat ? piece : tensor.data_ptr(), to_flat ? tensor.const_data_ptr() : piece,
                  tensor.nbytes());
    } else {
      const at::Tensor piece = flat.narrow(0, offset, tensor.numel()).view(tensor.sizes());
      (to_flat ? piece : tensor).copy_(to_flat ? tensor : piece);
    }
    offset += tensor.numel();
  }
}

}  // namespace

Op op_of(const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM: return Op::sum;
    case c10d::ReduceOp::AVG: return Op::avg;
    case c10d::ReduceOp::PRODUCT: return Op::prod;
    case c10d::ReduceOp::MIN: return Op::min;
    case c10d::ReduceOp::MAX: return Op::max;
    case c10d::ReduceOp::BAND: return Op::bit_and;
    case c10d::ReduceOp::BOR: return Op::bit_or;
    case c10d::ReduceOp::BXOR: return Op::bit_xor;
    case c10d::ReduceOp::PREMUL_SUM: return Op::premul_sum;
    default: refuse("op has the unknown value ", static_cast<int>(op.op_));
  }
}

std::size_t count_of(const at::Tensor& tensor) {
  return tensor.numel() * (tensor.itemsize() / size_of(carrier_of(tensor)));
}

std::vector<std::size_t> counts_of(at::TensorList tensors) {
  std::vector<std::size_t> counts;
  counts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) counts.push_back(count_of(tensor));
  return counts;
}

Staging Staging::on_host(c10::Device device) {
  Staging staging(device);
  if (device.is_cpu()) return staging;
  staging.buffer_device_ = c10::kCPU;
  staging.copies_all_ = true;
  const auto* runtime = c10::impl::getDeviceGuardImpl(device.type());
  staging.copy_stream_ =
      CopyStream{runtime->getStreamFromGlobalPool(device), c10::Event(device.type())};
  staging.copy_stream_->tensors_ready.record(current_stream(device));
  return staging;
}

void Staging::check(const at::Tensor& tensor, const at::Tensor& first, bool is_written) const {
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized())
    refuse("a tensor is sparse, nested or quantized, but this call takes only dense ones");
  if (tensor.device() != device_)
    refuse("one tensor is on ", tensor.device(), " and another on ", device_);
  if (tensor.dtype() != first.dtype())
    refuse("one tensor in a list has type ", first.dtype(), " and another ", tensor.dtype());
  if (is_written && at::has_internal_overlap(tensor) == at::MemOverlap::Yes)
    refuse("an output is an expanded tensor, whose elements share their memory");
  if (is_written && tensor._is_zerotensor()) refuse("an output is a zero tensor, with no memory");
  if (const std::size_t needed = storage_needed(tensor); needed > tensor.storage().nbytes()) {
    refuse("a tensor of shape ", tensor.sizes(), " needs ", needed, " bytes, but its storage has ",
           tensor.storage().nbytes());
  }
}

void Staging::keep(const c10::Storage& storage) {
  storages_.push_back(storage);
  storage_bytes_.push_back(storage.nbytes());
}

at::Tensor Staging::allocate(std::int64_t count, c10::ScalarType type) {
  at::Tensor memory = at::empty(
      {count}, at::device(buffer_device_).dtype(type).pinned_memory(copy_stream_.has_value()));
  keep(memory.storage());
  return memory;
}

void Staging::separate_calls(std::size_t calls, at::TensorList inputs, at::TensorList outputs) {
  struct MemorySpan {
    std::uintptr_t start;
    std::uintptr_t end;
    std::size_t call;
  };
  std::vector<MemorySpan> spans;
  for (const at::TensorList tensors : {inputs, outputs}) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i];
      check(tensor, tensor, false);
      const auto storage = reinterpret_cast<std::uintptr_t>(tensor.storage().data());
      if (const std::size_t end = storage_needed(tensor); end > 0)
        spans.push_back(
            {storage + tensor.storage_offset() * tensor.itemsize(), storage + end, i % calls});
    }
  }
  std::ranges::sort(spans, {}, &MemorySpan::start);
  MemorySpan furthest{};
  for (const MemorySpan& span : spans) {
    copies_all_ |= span.start < furthest.end && span.call != furthest.call;
    if (span.end > furthest.end) furthest = span;
  }
}

Buffer Staging::scratch(std::size_t count, DataType type) {
  const auto bytes = static_cast<std::int64_t>(count * size_of(type));
  return {allocate(bytes, at::kByte).data_ptr(), count, type};
}

Buffer Staging::stage(at::TensorList tensors, bool is_read, bool is_written) {
  if (tensors.empty()) refuse("a list of tensors is empty");
  const at::Tensor& first = tensors[0];
  std::size_t count = 0;
  std::int64_t elements = 0;
  for (const at::Tensor& tensor : tensors) {
    check(tensor, first, is_written);
    keep(tensor.storage());
    count += count_of(tensor);
    elements += tensor.numel();
  }
  if (!copies_all_ && lie_end_to_end(tensors) && is_aligned(first)) {
    void* data = is_written ? first.data_ptr() : const_cast<void*>(first.const_data_ptr());
    return {data, count, carrier_of(first)};
  }
  std::vector<at::Tensor> pieces;
  pieces.reserve(tensors.size());
  // Later changes to the shape of a tensor do not reach these.
  for (const at::Tensor& tensor : tensors) pieces.push_back(tensor.tensor_data());
  const at::Tensor flat = allocate(elements, pieces[0].scalar_type());
  copies_.push_back({flat, std::move(pieces), is_read, is_written});
  return {flat.data_ptr(), count, carrier_of(first)};
}

ConstBuffer Staging::apart(ConstBuffer input, Buffer output,
                           std::optional<std::ptrdiff_t> in_place) {
  const auto bytes = static_cast<std::intptr_t>(input.bytes());
  const auto lead =
      reinterpret_cast<std::intptr_t>(input.data) - reinterpret_cast<std::intptr_t>(output.data);
  if (bytes == 0 || lead <= -bytes || std::cmp_greater_equal(lead, output.bytes())) return input;
  if (in_place && lead == *in_place * static_cast<std::intptr_t>(size_of(input.type))) return input;
  const at::Tensor copy = allocate(bytes, at::kByte);
  const at::Tensor original = at::from_blob(const_cast<void*>(input.data), {bytes},
                                            at::device(buffer_device_).dtype(at::kByte));
  copies_.push_back({copy, {original}, true, false});
  return {copy.const_data_ptr(), input.count, input.type};
}

ReduceOp Staging::reduction(const c10d::ReduceOp& op, const at::Tensor& operand) {
  const Op chosen = op_of(op);
  const bool linear = chosen == Op::sum || chosen == Op::avg || chosen == Op::premul_sum;
  if (!type_of(operand) || (operand.is_complex() && !linear))
    refuse("op is ", name(chosen), ", which is not defined on ", operand.dtype());
  if (chosen != Op::premul_sum) return chosen;

  const auto* factor = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (factor == nullptr) refuse("op is a pre-multiplied sum with no factor");
  if (!factor->tensor_factor.defined()) return ReduceOp::premul_sum(factor->double_factor);
  if (factor->tensor_factor.is_cpu())
    return ReduceOp::premul_sum(factor->tensor_factor.item<double>());
  const at::Tensor scalar =
      factor->tensor_factor.to(device_, c10::toRealValueType(operand.scalar_type()));
  return ReduceOp::premul_sum_at(read(scalar).data);
}

bool Staging::has_copies_in() const { return std::ranges::any_of(copies_, &StagedCopy::is_read); }

bool Staging::has_copies_out() const {
  return std::ranges::any_of(copies_, &StagedCopy::is_written);
}

void Staging::copy_in() {
  for (std::size_t i = 0; i < storages_.size(); ++i) {
    if (storages_[i].nbytes() != storage_bytes_[i])
      refuse("a tensor's storage was resized while its operation was pending");
  }
  if (copies_.empty()) return;
  c10::OptionalStreamGuard on_own_stream;
  if (copy_stream_) {
    copy_stream_->tensors_ready.block(copy_stream_->stream);
    on_own_stream.reset_stream(copy_stream_->stream);
  }
  for (const StagedCopy& copy : copies_) {
    if (copy.is_read) copy_pieces(copy.flat, copy.tensors, CopyDirection::to_flat);
  }
}

void Staging::copy_out() const {
  if (copies_.empty()) return;
  c10::OptionalStreamGuard on_own_stream;
  if (copy_stream_) on_own_stream.reset_stream(copy_stream_->stream);
  for (const StagedCopy& copy : copies_) {
    if (copy.is_written) copy_pieces(copy.flat, copy.tensors, CopyDirection::from_flat);
  }
  if (copy_stream_) copy_stream_->stream.synchronize();
}

}  // namespace allfold::pytorch

// Tensors as Allfold's buffers.
#pragma once

#include <c10/core/Event.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <utility>
#include <vector>

#include "allfold/buffer.hpp"
#include "allfold/reduce_op.hpp"

namespace allfold::pytorch {

/// How many of Allfold's elements a tensor has: two for a complex number, and one for each byte of
/// a type that Allfold lacks.
std::size_t count_of(const at::Tensor& tensor);
std::vector<std::size_t> counts_of(at::TensorList tensors);

Op op_of(const c10d::ReduceOp& op);

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

/// The memory of one operation. A list of tensors is one buffer, in which they lie end to end, each
/// in row-major order. Tensors that are not laid out so go through a copy. No data moves before
/// `copy_in`, which belongs at the operation's turn.
class Staging {
 public:
  explicit Staging(c10::Device device) : device_(device), buffer_device_(device) {}
  /// The buffers are in host memory, wherever the tensors are.
  static Staging on_host(c10::Device device);

  ConstBuffer read(at::TensorList tensors) { return stage(tensors, true, false); }
  Buffer write(at::TensorList tensors) { return stage(tensors, false, true); }
  Buffer update(const at::Tensor& tensor) { return stage(tensor, true, true); }
  /// For several calls, of which call i has every `calls`-th tensor of the lists from i on. If they
  /// share memory, all tensors will go through copies, so that each call reads what was there
  /// first.
  void separate_calls(std::size_t calls, at::TensorList inputs, at::TensorList outputs);
  /// Memory whose values do not matter.
  Buffer scratch(std::size_t count, DataType type);

  /// `input`, or a copy if it overlaps `output` other than by starting `in_place` elements into it.
  ConstBuffer apart(ConstBuffer input, Buffer output, std::optional<std::ptrdiff_t> in_place);
  /// Refuses what is not defined on the type of `operand`.
  ReduceOp reduction(const c10d::ReduceOp& op, const at::Tensor& operand);

  [[nodiscard]] bool has_copies_in() const;
  [[nodiscard]] bool has_copies_out() const;
  /// Moves the inputs from the tensors to the copies.
  void copy_in();
  /// Moves the results from the copies to the tensors.
  void copy_out() const;
  /// All the memory that the operation uses, which this keeps alive.
  [[nodiscard]] c10::ArrayRef<c10::Storage> storages() const { return storages_; }

 private:
  struct StagedCopy {
    at::Tensor flat;
    std::vector<at::Tensor> tensors;
    bool is_read;
    bool is_written;
  };

  /// For copies between a GPU and host memory.
  struct CopyStream {
    c10::Stream stream;
    c10::Event tensors_ready;
  };

  Buffer stage(at::TensorList tensors, bool is_read, bool is_written);
  void check(const at::Tensor& tensor, const at::Tensor& first, bool is_written) const;
  at::Tensor allocate(std::int64_t count, c10::ScalarType type);
  void keep(const c10::Storage& storage);

  c10::Device device_;
  c10::Device buffer_device_;
  c10::SmallVector<c10::Storage, 2> storages_;
  /// How long each of those was when it was staged.
  c10::SmallVector<std::size_t, 2> storage_bytes_;
  std::vector<StagedCopy> copies_;
  std::optional<CopyStream> copy_stream_;
  bool copies_all_ = false;
};

}  // namespace allfold::pytorch

// Tensors as Allfold's buffers.
#pragma once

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

/// The memory of one operation. A list of tensors is one buffer, in which they lie end to end, each
/// in row-major order. Tensors that are not laid out so go through a copy.
class Staging {
 public:
  explicit Staging(c10::Device device) : device_(device) {}

  ConstBuffer read(at::TensorList tensors) { return stage(tensors, true, false); }
  Buffer write(at::TensorList tensors) { return stage(tensors, false, true); }
  Buffer update(const at::Tensor& tensor) { return stage(tensor, true, true); }

  /// `input`, or a copy if it overlaps `output` other than by starting `in_place` elements into it.
  ConstBuffer apart(ConstBuffer input, Buffer output, std::optional<std::ptrdiff_t> in_place);
  /// Refuses what is not defined on the type of `operand`.
  ReduceOp reduction(const c10d::ReduceOp& op, const at::Tensor& operand);

  /// Moves the results from the copies to the tensors.
  void write_back() const;
  /// All the memory that the operation uses, which this keeps alive.
  [[nodiscard]] c10::ArrayRef<c10::Storage> storages() const { return storages_; }

 private:
  struct Copy {
    at::Tensor flat;
    std::vector<at::Tensor> tensors;
  };

  Buffer stage(at::TensorList tensors, bool is_read, bool is_written);
  void check(const at::Tensor& tensor, const at::Tensor& first) const;

  c10::Device device_;
  c10::SmallVector<c10::Storage, 2> storages_;
  std::vector<Copy> results_;
};

}  // namespace allfold::pytorch

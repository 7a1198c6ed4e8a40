#include "operators.hpp"

#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "errors.hpp"

namespace allfold::pytorch {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using PartCounts = std::optional<c10::SmallVector<int, 16>>;

/// Never destroyed, since it holds a function of Python.
const BackendSearch* backend_search = nullptr;

c10::intrusive_ptr<AllfoldBackend> backend_of(const std::string& group_name, c10::Device device) {
  try {
    const auto backend = c10d::resolve_process_group(group_name)->getBackend(device.type());
    if (auto own = c10::dynamic_intrusive_pointer_cast<AllfoldBackend>(backend)) return own;
  } catch (const c10::Error&) {
    // The search finds the group, or says what is wrong.
  }
  return (*backend_search)(group_name, c10::DeviceTypeName(device.type(), true));
}

std::string type_name(const at::Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

/// The communicator checks the counts against its size and the input's length.
PartCounts counts_from(at::OptionalIntArrayRef parts) {
  if (!parts.has_value()) return std::nullopt;
  PartCounts counts(std::in_place);
  for (const std::int64_t count : *parts) {
    if (!std::in_range<int>(count))
      refuse("parts holds ", count, ", which is not a possible number of parts");
    counts->push_back(static_cast<int>(count));
  }
  return counts;
}

/// The tensors of an operator, checked under the names that its schema gives them.
class NamedTensors {
 public:
  NamedTensors(const at::Tensor& input, bool has_parts) : input_(input), has_parts_(has_parts) {
    add_read("input", input);
    if (has_parts && input.dim() == 0)
      refuse("input has no dimensions, but with parts its first one must count this rank's parts");
  }

  /// Of the input, or of one of its parts.
  [[nodiscard]] at::IntArrayRef shape() const { return input_.sizes().slice(has_parts_ ? 1 : 0); }
  [[nodiscard]] const char* name_of_shape() const {
    return has_parts_ ? "a part of input" : "input";
  }

  void add_read(const char* name, const at::Tensor& tensor) {
    check(name, tensor);
    read_.push_back(tensor);
  }

  void add_written(const char* name, const at::Tensor& tensor) {
    check(name, tensor);
    if (!tensor.is_contiguous())
      refuse(name, " is written in place, so it must be contiguous, but its shape is ",
             tensor.sizes(), " and its strides are ", tensor.strides());
    written_.push_back(tensor);
  }

  void need_shape_of_input(const char* name, const at::Tensor& tensor) const {
    if (tensor.sizes() != shape())
      refuse(name, " has shape ", tensor.sizes(), ", but ", name_of_shape(), " has ", shape());
  }

  /// The sum of parts may have another float type. The communicator checks which.
  void need_type_of_sum(const char* name, const at::Tensor& tensor) const {
    if (has_parts_ && tensor.is_floating_point() && input_.is_floating_point()) return;
    if (tensor.dtype() != input_.dtype())
      refuse(name, " has type ", type_name(tensor), ", but input has ", type_name(input_));
  }

  /// It blocks on the CPU, and uses the current stream on a GPU.
  void run(const char* name, const std::string& group_name, Prepare prepare) const {
    backend_of(group_name, input_.device())
        ->run({c10d::OpType::ALLREDUCE, name, read_, written_, false}, prepare);
    // Autograd may have saved one of them earlier.
    for (const at::Tensor& tensor : written_) {
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    }
  }

 private:
  void check(const char* name, const at::Tensor& tensor) const {
    if (tensor.device() != input_.device())
      refuse(name, " is on ", tensor.device(), ", but input is on ", input_.device());
    if (tensor.requires_grad() && c10::GradMode::is_enabled())
      refuse(name, " requires grad, but this operator has no derivative; call it under ",
             "torch.no_grad() or torch.inference_mode()");
  }

  const at::Tensor& input_;
  bool has_parts_;
  c10::SmallVector<at::Tensor, 3> read_;
  c10::SmallVector<at::Tensor, 3> written_;
};

void all_reduce_kernel(const at::Tensor& input, const at::Tensor& output,
                       const std::string& group_name, at::OptionalIntArrayRef parts) {
  translating([&] {
    const PartCounts counts = counts_from(parts);
    NamedTensors tensors(input, counts.has_value());
    tensors.add_written("output", output);
    tensors.need_shape_of_input("output", output);
    tensors.need_type_of_sum("output", output);
    tensors.run("all_reduce", group_name, [&](Staging& staging) -> Calls {
      const Buffer to = staging.write(output);
      const ConstBuffer given = staging.read(input);
      const bool is_alike = given.count == to.count && given.type == to.type;
      const ConstBuffer from =
          staging.apart(given, to, is_alike ? std::optional<std::ptrdiff_t>(0) : std::nullopt);
      const ReduceOp op = staging.reduction(c10d::ReduceOp::SUM, input);
      return [=](Communicator& comm, Stream stream) {
        if (counts) {
          comm.all_reduce(from, Parts{*counts}, to, op, stream);
        } else {
          comm.all_reduce(from, to, op, stream);
        }
      };
    });
  });
}

void need_type_of_rows(const char* name, const at::Tensor& tensor) {
  const c10::ScalarType type = tensor.scalar_type();
  if (type != at::kBFloat16 && type != at::kHalf && type != at::kFloat)
    refuse(name, " has type ", type_name(tensor), ", but must have bfloat16, float16 or float32");
}

/// A flat input is cut into rows, since the back end's allocator gives flat tensors.
void need_whole_rows(const NamedTensors& tensors, const at::Tensor& weight) {
  const std::int64_t length = weight.numel();
  if (weight.dim() != 1 || length == 0 || std::cmp_greater(length, RmsNorm::longest_row))
    refuse("weight has shape ", weight.sizes(), ", but must be one row of 1 to ",
           RmsNorm::longest_row, " elements");
  const at::IntArrayRef shape = tensors.shape();
  if (shape.size() > 1 ? shape.back() != length : c10::multiply_integers(shape) % length != 0)
    refuse(tensors.name_of_shape(), " has shape ", shape, ", but weight has ", length,
           " elements, which is the length of a row");
}

/// `norm` has the numbers. The communicator checks those, the scales and overlaps.
void normalize(const at::Tensor& input, const at::Tensor& output, const at::Tensor& weight,
               const std::string& group_name, RmsNorm norm, const OptionalTensor& residual,
               const OptionalTensor& scale, const OptionalTensor& row_scales,
               at::OptionalIntArrayRef parts) {
  const PartCounts counts = counts_from(parts);
  NamedTensors tensors(input, counts.has_value());
  need_type_of_rows(counts ? "weight" : "input", counts ? weight : input);
  need_whole_rows(tensors, weight);
  tensors.add_read("weight", weight);
  tensors.need_type_of_sum("weight", weight);
  tensors.add_written("output", output);
  tensors.need_shape_of_input("output", output);
  if (output.scalar_type() != at::kFloat8_e4m3fn && output.dtype() != weight.dtype())
    refuse("output has type ", type_name(output), ", but must have ", type_name(weight),
           ", as weight does, or float8_e4m3fn");
  if (residual) {
    tensors.add_written("residual", *residual);
    tensors.need_shape_of_input("residual", *residual);
    if (residual->dtype() != weight.dtype())
      refuse("residual has type ", type_name(*residual), ", but weight has ", type_name(weight));
  }
  if (scale) tensors.add_read("scale", *scale);
  if (row_scales) tensors.add_written("row_scales", *row_scales);
  tensors.run("all_reduce_rms_norm", group_name, [&](Staging& staging) -> Calls {
    const ConstBuffer from = staging.read(input);
    const Buffer to = staging.write(output);
    norm.weight = staging.read(weight);
    if (residual) norm.residual = staging.update(*residual);
    if (scale) norm.scale = staging.read(*scale);
    if (row_scales) norm.row_scales = staging.write(*row_scales);
    return [=](Communicator& comm, Stream stream) {
      if (counts) {
        comm.all_reduce_rms_norm(from, Parts{*counts}, to, norm, stream);
      } else {
        comm.all_reduce_rms_norm(from, to, norm, stream);
      }
    };
  });
}

void number_scale_kernel(const at::Tensor& input, const at::Tensor& output,
                         const at::Tensor& weight, const std::string& group_name, double eps,
                         const OptionalTensor& residual, double weight_offset,
                         std::optional<double> scale, const OptionalTensor& row_scales,
                         at::OptionalIntArrayRef parts) {
  RmsNorm norm{.eps = eps, .weight_offset = weight_offset};
  if (scale) norm.scale = *scale;
  translating(
      [&] { normalize(input, output, weight, group_name, norm, residual, {}, row_scales, parts); });
}

void tensor_scale_kernel(const at::Tensor& input, const at::Tensor& output,
                         const at::Tensor& weight, const std::string& group_name, double eps,
                         const OptionalTensor& residual, double weight_offset,
                         const OptionalTensor& scale, const OptionalTensor& row_scales,
                         at::OptionalIntArrayRef parts) {
  const RmsNorm norm{.eps = eps, .weight_offset = weight_offset};
  translating([&] {
    normalize(input, output, weight, group_name, norm, residual, scale, row_scales, parts);
  });
}

}  // namespace

void register_operators(BackendSearch search) {
  backend_search = new BackendSearch(std::move(search));
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    // The kernels stay registered for as long as this lives.
    auto* const library =
        new torch::Library(torch::Library::IMPL, "allfold", key, __FILE__, __LINE__);
    library->impl("all_reduce", TORCH_FN(all_reduce_kernel));
    library->impl("all_reduce_rms_norm", TORCH_FN(tensor_scale_kernel));
    library->impl("all_reduce_rms_norm.number", TORCH_FN(number_scale_kernel));
  }
}

}  // namespace allfold::pytorch

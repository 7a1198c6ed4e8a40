#include "operators.hpp"

#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "errors.hpp"

namespace allfold::pytorch {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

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

/// The tensors of an operator, checked under the names that its schema gives them.
class NamedTensors {
 public:
  explicit NamedTensors(const at::Tensor& input) : input_(input) { add_read("input", input); }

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
    if (tensor.sizes() != input_.sizes())
      refuse(name, " has shape ", tensor.sizes(), ", but input has ", input_.sizes());
  }

  void need_type_of_input(const char* name, const at::Tensor& tensor) const {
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
  c10::SmallVector<at::Tensor, 3> read_;
  c10::SmallVector<at::Tensor, 3> written_;
};

void all_reduce_kernel(const at::Tensor& input, const at::Tensor& output,
                       const std::string& group_name) {
  translating([&] {
    NamedTensors tensors(input);
    tensors.add_written("output", output);
    tensors.need_shape_of_input("output", output);
    tensors.need_type_of_input("output", output);
    tensors.run("all_reduce", group_name, [&](Staging& staging) -> Calls {
      const Buffer to = staging.write(output);
      const ConstBuffer from = staging.apart(staging.read(input), to, 0);
      const ReduceOp op = staging.reduction(c10d::ReduceOp::SUM, input);
      return [=](Communicator& comm, Stream stream) { comm.all_reduce(from, to, op, stream); };
    });
  });
}

/// A flat input is cut into rows, since the back end's allocator gives flat tensors.
std::int64_t rows_of(const at::Tensor& input, const at::Tensor& weight) {
  const c10::ScalarType type = input.scalar_type();
  if (type != at::kBFloat16 && type != at::kHalf && type != at::kFloat)
    refuse("input has type ", type_name(input), ", but must have bfloat16, float16 or float32");
  const std::int64_t length = weight.numel();
  if (weight.dim() != 1 || length == 0 || std::cmp_greater(length, RmsNorm::longest_row))
    refuse("weight has shape ", weight.sizes(), ", but must be one row of 1 to ",
           RmsNorm::longest_row, " elements");
  if (input.dim() > 1 ? input.size(-1) != length : input.numel() % length != 0)
    refuse("input has shape ", input.sizes(), ", but weight has ", length,
           " elements, which is the length of a row");
  return input.numel() / length;
}

/// `norm` has the numbers. The communicator checks those, the scales and overlaps.
void normalize(const at::Tensor& input, const at::Tensor& output, const at::Tensor& weight,
               const std::string& group_name, RmsNorm norm, const OptionalTensor& residual,
               const OptionalTensor& scale, const OptionalTensor& row_scales) {
  NamedTensors tensors(input);
  const std::int64_t rows = rows_of(input, weight);
  tensors.add_read("weight", weight);
  tensors.need_type_of_input("weight", weight);
  tensors.add_written("output", output);
  tensors.need_shape_of_input("output", output);
  if (output.scalar_type() != at::kFloat8_e4m3fn && output.dtype() != input.dtype())
    refuse("output has type ", type_name(output), ", but must have ", type_name(input),
           ", as input does, or float8_e4m3fn");
  if (residual) {
    tensors.add_written("residual", *residual);
    tensors.need_shape_of_input("residual", *residual);
    tensors.need_type_of_input("residual", *residual);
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
      comm.all_reduce_rms_norm(from, to, norm, stream);
    };
  });
}

void number_scale_kernel(const at::Tensor& input, const at::Tensor& output,
                         const at::Tensor& weight, const std::string& group_name, double eps,
                         const OptionalTensor& residual, double weight_offset,
                         std::optional<double> scale, const OptionalTensor& row_scales) {
  RmsNorm norm{.eps = eps, .weight_offset = weight_offset};
  if (scale) norm.scale = *scale;
  translating(
      [&] { normalize(input, output, weight, group_name, norm, residual, {}, row_scales); });
}

void tensor_scale_kernel(const at::Tensor& input, const at::Tensor& output,
                         const at::Tensor& weight, const std::string& group_name, double eps,
                         const OptionalTensor& residual, double weight_offset,
                         const OptionalTensor& scale, const OptionalTensor& row_scales) {
  const RmsNorm norm{.eps = eps, .weight_offset = weight_offset};
  translating(
      [&] { normalize(input, output, weight, group_name, norm, residual, scale, row_scales); });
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

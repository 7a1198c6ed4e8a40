#include "comms_range.hpp"

#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

namespace allfold::pytorch {
namespace {

/// Analysers know a call by the name that NCCL's back end gives it.
std::string name_in_traces(const TorchOperation& operation) {
  using enum c10d::OpType;
  const std::string_view name = operation.name;
  switch (operation.type) {
    case ALLREDUCE: return name == "all_reduce" ? "allreduce" : operation.name;
    case _ALLREDUCE_SPARSE: return "allreduce";
    case ALLREDUCE_COALESCED: return "allreduce_coalesced";
    case _ALLGATHER_BASE: return "_allgather_base";
    case _REDUCE_SCATTER_BASE: return "_reduce_scatter_base";
    case ALLTOALL_BASE: return "all_to_allv";
    case RECVANYSOURCE: return "recv";
    case COALESCED:
      if (name == "all_gather") return "allgather_into_tensor_coalesced";
      return name == "reduce_scatter" ? "reduce_scatter_tensor_coalesced" : operation.name;
    default: return operation.name;
  }
}

/// The profiler writes this text into JSON as it is.
std::string plain(std::string text) {
  const auto needs_escape = [](unsigned char letter) {
    return letter < ' ' || letter == '"' || letter == '\\';
  };
  std::ranges::replace_if(text, needs_escape, '_');
  return text;
}

std::int64_t elements_in(at::TensorList tensors) {
  std::int64_t total = 0;
  for (const at::Tensor& tensor : tensors) total += tensor.numel();
  return total;
}

/// How an all-to-all divides one side: into `rows`, or into the tensors of a list.
std::vector<std::int64_t> split_sizes(c10d::OpType type, at::TensorList tensors,
                                      c10::IntArrayRef rows) {
  if (type != c10d::OpType::ALLTOALL) return rows.vec();
  std::vector<std::int64_t> sizes;
  for (const at::Tensor& tensor : tensors) sizes.push_back(tensor.numel());
  return sizes;
}

/// The first of `ranks` and the step between them, or -1 twice if they do not rise evenly.
std::pair<int, int> start_and_stride(const std::vector<std::int64_t>& ranks) {
  const std::int64_t stride = ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
  const auto uneven = std::ranges::adjacent_find(
      ranks, [&](std::int64_t rank, std::int64_t next) { return next - rank != stride; });
  if (stride < 0 || uneven != ranks.end()) return {-1, -1};
  return {ranks[0], stride};
}

template <class Details>
concept HasSequence = requires(Details details) {
  details.setSequenceInfo(0, false);
};

/// The older releases have no place for the sequence number, or for whether it is asynchronous.
template <class Details = torch::ParamCommsDebugInfo, class... Fields>
std::shared_ptr<Details> make_details(const TorchOperation& operation, Fields... fields) {
  std::shared_ptr<Details> details;
  if constexpr (std::is_constructible_v<Details, Fields..., bool>) {
    details = std::make_shared<Details>(std::move(fields)..., operation.async);
  } else {
    details = std::make_shared<Details>(std::move(fields)...);
  }
  if constexpr (HasSequence<Details>)
    details->setSequenceInfo(operation.sequence_number, operation.is_message);
  return details;
}

}  // namespace

void CommsRange::open(const GroupIdentity& group, const TorchOperation& operation) {
  const at::TensorList inputs = operation.inputs, outputs = operation.outputs;
  const at::TensorList typed = inputs.empty() ? outputs : inputs;
  const std::tuple names{group.name, plain(group.description)};
  const std::string name = name_in_traces(operation);
  const int rank = operation.peer.value_or(group.rank);
  const int size = static_cast<int>(group.ranks.size());
  const auto [start, stride] = start_and_stride(group.ranks);
  const auto sent = split_sizes(operation.type, inputs, operation.input_rows);
  const auto received = split_sizes(operation.type, outputs, operation.output_rows);
  const auto details = make_details(
      operation, names, rank, name, elements_in(inputs), elements_in(outputs),
      typed.empty() ? at::kByte : typed[0].scalar_type(), sent, received, start, stride, size);
  // It derives its own list from the stride, which not every group has.
  const_cast<std::vector<std::int64_t>&>(details->getGroupRanks()) = group.ranks;

  open_ = std::make_unique<OpenRange>(details);
  at::RecordFunction& range = open_->range;
  if (!range.isActive()) return;
  const std::tuple number{static_cast<std::int64_t>(operation.sequence_number),
                          operation.is_message};
  // Execution traces are read by position.
  std::vector<c10::IValue> arguments{inputs, number,   names, rank,   name,
                                     sent,   received, start, stride, size};
  if (HasSequence<torch::ParamCommsDebugInfo>) arguments.emplace_back(operation.async);
  range.before(at::kParamCommsCallName, &arguments);
  if (range.needsOutputs()) range.setOutputs(std::vector<c10::IValue>(1, outputs));
  if (HasSequence<torch::ParamCommsDebugInfo>) return;
  // A range's name is all that such a release exports whatever the profiler's options.
  at::RecordFunction(at::RecordScope::FUNCTION).before(c10::str("Seq ", operation.sequence_number));
}

}  // namespace allfold::pytorch

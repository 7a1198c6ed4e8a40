// Each of PyTorch's collectives as Allfold's calls.
#include <algorithm>
#include <numeric>

#include "backend.hpp"
#include "errors.hpp"

namespace allfold::pytorch {
namespace {

using c10d::OpType;
using Counts = std::vector<std::size_t>;

template <class Options>
TorchOperation operation(OpType type, const char* name, at::TensorList inputs,
                         at::TensorList outputs, const Options& options) {
  TorchOperation made{type, name, inputs, outputs, options.asyncOp, options.timeout};
  if constexpr (requires { options.rootRank; }) made.peer = static_cast<int>(options.rootRank);
  return made;
}

bool are_equal(const Counts& counts) {
  return std::ranges::count(counts, counts[0]) == std::ssize(counts);
}

void need_one_for_each_rank(std::size_t length, int size, const char* what) {
  if (std::cmp_not_equal(length, size))
    refuse("there are ", length, " ", what, ", but ", size, " ranks");
}

Counts piece_counts(at::TensorList pieces, int size) {
  need_one_for_each_rank(pieces.size(), size, "tensors in the list");
  return counts_of(pieces);
}

void need_equal_pieces(at::TensorList pieces, int size) {
  if (!are_equal(piece_counts(pieces, size))) refuse("the tensors in the list differ in size");
}

/// The pieces that `rows` cut `tensor` into; equal ones if there are no `rows`.
Counts row_counts(const at::Tensor& tensor, const AllfoldBackend::Sizes& rows, int size) {
  if (tensor.dim() == 0) refuse("all_to_all_single cannot split a tensor with no dimension");
  const std::int64_t total = tensor.size(0);
  if (rows.empty()) {
    if (total % size != 0)
      refuse("a tensor has ", total, " rows, which do not divide among ", size, " ranks");
    return Counts(size, count_of(tensor) / size);
  }
  need_one_for_each_rank(rows.size(), size, "split sizes");
  const std::size_t row = total == 0 ? 0 : count_of(tensor) / total;
  Counts counts;
  std::int64_t left = total;
  for (const std::int64_t piece : rows) {
    if (piece < 0 || piece > left) break;
    left -= piece;
    counts.push_back(piece * row);
  }
  if (left != 0 || counts.size() != rows.size())
    refuse("the split sizes ", c10::IntArrayRef(rows), " do not add up to the ", total,
           " rows of their tensor");
  return counts;
}

std::ptrdiff_t start_of_piece(const Counts& counts, int rank) {
  return static_cast<std::ptrdiff_t>(
      std::accumulate(counts.begin(), counts.begin() + rank, std::size_t{0}));
}

Calls reduce_to_all(Staging& staging, const at::Tensor& tensor, const c10d::ReduceOp& asked) {
  const Buffer data = staging.update(tensor);
  const ReduceOp op = staging.reduction(asked, tensor);
  return [=](Communicator& comm, Stream stream) { comm.all_reduce(data, op, stream); };
}

Calls gather_to_all(Staging& staging, int rank, at::TensorList input, at::TensorList output) {
  const Buffer to = staging.write(output);
  const ConstBuffer own = staging.read(input);
  const ConstBuffer from = staging.apart(own, to, rank * own.count);
  return [=](Communicator& comm, Stream stream) { comm.all_gather(from, to, stream); };
}

Calls gather_to_root(Staging& staging, int rank, const at::Tensor& input, at::TensorList output,
                     int root) {
  const Buffer to = rank == root ? staging.write(output) : Buffer{};
  const ConstBuffer own = staging.read(input);
  const ConstBuffer from = staging.apart(own, to, root * own.count);
  return [=](Communicator& comm, Stream stream) { comm.gather(from, to, root, stream); };
}

Calls reduce_and_scatter(Staging& staging, int rank, at::TensorList input, const at::Tensor& output,
                         const c10d::ReduceOp& asked) {
  const Buffer to = staging.write(output);
  const ConstBuffer from = staging.apart(staging.read(input), to, -(rank * to.count));
  const ReduceOp op = staging.reduction(asked, output);
  return [=](Communicator& comm, Stream stream) { comm.reduce_scatter(from, to, op, stream); };
}

/// Always the uneven call: a rank whose own pieces are equal cannot know that the others' are.
Calls exchange_pieces(Staging& staging, at::TensorList input, Counts sent, at::TensorList output,
                      Counts received) {
  const Buffer to = staging.write(output);
  const ConstBuffer from =
      staging.apart(staging.read(input), to, sent == received ? std::optional(0) : std::nullopt);
  return [from, to, sent = std::move(sent), received = std::move(received)](Communicator& comm,
                                                                            Stream stream) {
    comm.all_to_all(from, Pieces{sent}, to, Pieces{received}, stream);
  };
}

/// The calls that `prepare` gives for each input, as one group. Ranks that differ in how many get a
/// mismatch, and do not take each other's later calls for the rest.
template <class PrepareOne>
Calls coalesce(Staging& staging, at::TensorList inputs, at::TensorList outputs,
               const PrepareOne& prepare) {
  const std::size_t length = inputs.size();
  if (length == 1) return prepare(0);
  staging.separate_calls(length, inputs, outputs);
  std::vector<Calls> parts;
  parts.reserve(length);
  for (std::size_t i = 0; i < length; ++i) parts.push_back(prepare(i));
  return [parts = std::move(parts), check = staging.scratch(length, length_check_type)](
             Communicator& comm, Stream stream) {
    allfold::group([&] {
      comm.all_reduce(check, length_check_op, stream);
      for (const Calls& part : parts) part(comm, stream);
    });
  };
}

void need_pairs(at::TensorList inputs, at::TensorList outputs) {
  if (inputs.size() != outputs.size())
    refuse("there are ", inputs.size(), " inputs, but ", outputs.size(), " outputs");
}

}  // namespace

WorkPtr AllfoldBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only(tensors);
  if (tensor.is_sparse()) return allreduce_sparse(tensors, options);
  return run(operation(OpType::ALLREDUCE, "all_reduce", tensor, tensor, options),
             [&](Staging& staging) { return reduce_to_all(staging, tensor, options.reduceOp); });
}

WorkPtr AllfoldBackend::allreduce_coalesced(Tensors& tensors,
                                            const c10d::AllreduceCoalescedOptions& options) {
  return run(operation(OpType::ALLREDUCE_COALESCED, "all_reduce", tensors, tensors, options),
             [&](Staging& staging) {
               return coalesce(staging, tensors, {}, [&](std::size_t i) {
                 return reduce_to_all(staging, tensors[i], options.reduceOp);
               });
             });
}

WorkPtr AllfoldBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const at::Tensor& tensor = only(tensors);
  return run(operation(OpType::REDUCE, "reduce", tensor, tensor, options), [&](Staging& staging) {
    const int root = checked_rank("the root", options.rootRank);
    const ReduceOp op = staging.reduction(options.reduceOp, tensor);
    const Buffer to = rank_ == root ? staging.update(tensor) : Buffer{};
    const ConstBuffer from = rank_ == root ? ConstBuffer{to} : staging.read(tensor);
    return [=](Communicator& comm, Stream stream) { comm.reduce(from, to, op, root, stream); };
  });
}

WorkPtr AllfoldBackend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                       const c10d::ReduceScatterOptions& options) {
  const at::Tensor& output = only(outputs);
  const Tensors& pieces = only(inputs);
  return run(operation(OpType::REDUCE_SCATTER, "reduce_scatter", pieces, output, options),
             [&](Staging& staging) -> Calls {
               const Counts counts = piece_counts(pieces, size_);
               if (are_equal(counts))
                 return reduce_and_scatter(staging, rank_, pieces, output, options.reduceOp);
               const Buffer to = staging.write(output);
               const ConstBuffer from =
                   staging.apart(staging.read(pieces), to, -start_of_piece(counts, rank_));
               const ReduceOp op = staging.reduction(options.reduceOp, output);
               return [=](Communicator& comm, Stream stream) {
                 comm.reduce_scatter(from, Pieces{counts}, to, op, stream);
               };
             });
}

WorkPtr AllfoldBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                             const c10d::ReduceScatterOptions& options) {
  return run(operation(OpType::_REDUCE_SCATTER_BASE, "reduce_scatter", input, output, options),
             [&](Staging& staging) {
               return reduce_and_scatter(staging, rank_, input, output, options.reduceOp);
             });
}

WorkPtr AllfoldBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                        const c10d::ReduceScatterOptions& options) {
  return run(operation(OpType::COALESCED, "reduce_scatter", inputs, outputs, options),
             [&](Staging& staging) {
               need_pairs(inputs, outputs);
               return coalesce(staging, inputs, outputs, [&](std::size_t i) {
                 return reduce_and_scatter(staging, rank_, inputs[i], outputs[i], options.reduceOp);
               });
             });
}

WorkPtr AllfoldBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const at::Tensor& tensor = only(tensors);
  return run(
      operation(OpType::BROADCAST, "broadcast", tensor, tensor, options), [&](Staging& staging) {
        const int root = checked_rank("the root", options.rootRank);
        const ConstBuffer own = rank_ == root ? staging.read(tensor) : staging.write(tensor);
        // In place, the root's buffer is only read.
        const Buffer data{const_cast<void*>(own.data), own.count, own.type};
        return [=](Communicator& comm, Stream stream) { comm.broadcast(data, root, stream); };
      });
}

WorkPtr AllfoldBackend::allgather(Lists& outputs, Tensors& inputs,
                                  const c10d::AllgatherOptions& options) {
  const at::Tensor& input = only(inputs);
  const Tensors& pieces = only(outputs);
  return run(operation(OpType::ALLGATHER, "all_gather", input, pieces, options),
             [&](Staging& staging) -> Calls {
               const Counts counts = piece_counts(pieces, size_);
               if (are_equal(counts)) return gather_to_all(staging, rank_, input, pieces);
               const Buffer to = staging.write(pieces);
               const ConstBuffer from =
                   staging.apart(staging.read(input), to, start_of_piece(counts, rank_));
               return [=](Communicator& comm, Stream stream) {
                 comm.all_gather(from, to, Pieces{counts}, stream);
               };
             });
}

WorkPtr AllfoldBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                        const c10d::AllgatherOptions& options) {
  return run(operation(OpType::_ALLGATHER_BASE, "all_gather", input, output, options),
             [&](Staging& staging) { return gather_to_all(staging, rank_, input, output); });
}

WorkPtr AllfoldBackend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                            const c10d::AllgatherOptions& options) {
  Tensors all;
  for (const Tensors& list : outputs) all.insert(all.end(), list.begin(), list.end());
  return run(operation(OpType::ALLGATHER_COALESCED, "all_gather", inputs, all, options),
             [&](Staging& staging) {
               need_one_for_each_rank(outputs.size(), size_, "lists of outputs");
               for (const Tensors& list : outputs) {
                 if (counts_of(list) != counts_of(inputs))
                   refuse("a list of outputs differs in its sizes from the inputs");
               }
               return coalesce(staging, inputs, all, [&](std::size_t i) {
                 Tensors pieces;
                 for (const Tensors& list : outputs) pieces.push_back(list[i]);
                 return gather_to_all(staging, rank_, inputs[i], pieces);
               });
             });
}

WorkPtr AllfoldBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                        const c10d::AllgatherOptions& options) {
  return run(operation(OpType::COALESCED, "all_gather", inputs, outputs, options),
             [&](Staging& staging) {
               need_pairs(inputs, outputs);
               return coalesce(staging, inputs, outputs, [&](std::size_t i) {
                 return gather_to_all(staging, rank_, inputs[i], outputs[i]);
               });
             });
}

WorkPtr AllfoldBackend::gather(Lists& outputs, Tensors& inputs,
                               const c10d::GatherOptions& options) {
  const at::Tensor& input = only(inputs);
  const at::TensorList pieces = rank_ == options.rootRank ? only(outputs) : at::TensorList{};
  return run(operation(OpType::GATHER, "gather", input, pieces, options), [&](Staging& staging) {
    const int root = checked_rank("the root", options.rootRank);
    if (rank_ == root) need_equal_pieces(pieces, size_);
    return gather_to_root(staging, rank_, input, pieces, root);
  });
}

WorkPtr AllfoldBackend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                           const c10d::GatherOptions& options) {
  const at::TensorList result = rank_ == options.rootRank ? output : at::TensorList{};
  return run(operation(OpType::GATHER, "gather", input, result, options), [&](Staging& staging) {
    const int root = checked_rank("the root", options.rootRank);
    return gather_to_root(staging, rank_, input, result, root);
  });
}

WorkPtr AllfoldBackend::scatter(Tensors& outputs, Lists& inputs,
                                const c10d::ScatterOptions& options) {
  const at::Tensor& output = only(outputs);
  const at::TensorList pieces = rank_ == options.rootRank ? only(inputs) : at::TensorList{};
  return run(operation(OpType::SCATTER, "scatter", pieces, output, options), [&](Staging& staging) {
    const int root = checked_rank("the root", options.rootRank);
    if (rank_ == root) need_equal_pieces(pieces, size_);
    const Buffer to = staging.write(output);
    const ConstBuffer from =
        rank_ == root ? staging.apart(staging.read(pieces), to, -(root * to.count)) : ConstBuffer{};
    return [=](Communicator& comm, Stream stream) { comm.scatter(from, to, root, stream); };
  });
}

WorkPtr AllfoldBackend::alltoall(Tensors& outputs, Tensors& inputs,
                                 const c10d::AllToAllOptions& options) {
  return run(operation(OpType::ALLTOALL, "all_to_all", inputs, outputs, options),
             [&](Staging& staging) {
               return exchange_pieces(staging, inputs, piece_counts(inputs, size_), outputs,
                                      piece_counts(outputs, size_));
             });
}

std::optional<Error> AllfoldBackend::check_equal(const at::Tensor& tensor) {
  const auto divergence = std::make_shared<std::optional<Error>>();
  TorchOperation check{OpType::ALLGATHER, "check_equal", tensor, {}, false};
  check.is_composite = true;
  run(check, [&](Staging& staging) -> Calls {
    return [divergence, buffer = staging.read(tensor)](Communicator& comm, Stream stream) {
      try {
        comm.check_equal(buffer, stream);
      } catch (const DivergenceError& error) {
        *divergence = error;
      }
    };
  });
  return *divergence;
}

WorkPtr AllfoldBackend::alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_rows,
                                      Sizes& input_rows, const c10d::AllToAllOptions& options) {
  TorchOperation exchange = operation(OpType::ALLTOALL_BASE, "all_to_all", input, output, options);
  exchange.input_rows = input_rows;
  exchange.output_rows = output_rows;
  return run(exchange, [&](Staging& staging) {
    return exchange_pieces(staging, input, row_counts(input, input_rows, size_), output,
                           row_counts(output, output_rows, size_));
  });
}

}  // namespace allfold::pytorch

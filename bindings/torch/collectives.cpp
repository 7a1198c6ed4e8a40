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
Operation operation(OpType type, const char* title, at::TensorList inputs, at::TensorList outputs,
                    const Options& options) {
  return {type, title, inputs, outputs, options.asyncOp, options.timeout};
}

bool are_equal(const Counts& counts) {
  return std::ranges::count(counts, counts[0]) == std::ssize(counts);
}

void need_one_for_each_rank(std::size_t length, const Communicator& comm, const char* what) {
  if (std::cmp_not_equal(length, comm.size()))
    refuse("there are ", length, " ", what, ", but ", comm.size(), " ranks");
}

Counts piece_counts(at::TensorList pieces, const Communicator& comm) {
  need_one_for_each_rank(pieces.size(), comm, "tensors in the list");
  return counts_of(pieces);
}

void need_equal_pieces(at::TensorList pieces, const Communicator& comm) {
  if (!are_equal(piece_counts(pieces, comm))) refuse("the tensors in the list differ in size");
}

/// The pieces that `rows` cut `tensor` into; equal ones if there are no `rows`.
Counts row_counts(const at::Tensor& tensor, const Backend::Sizes& rows, const Communicator& comm) {
  if (tensor.dim() == 0) refuse("all_to_all_single cannot split a tensor with no dimension");
  const std::int64_t total = tensor.size(0);
  if (rows.empty()) {
    if (total % comm.size() != 0)
      refuse("a tensor has ", total, " rows, which do not divide among ", comm.size(), " ranks");
    return Counts(comm.size(), count_of(tensor) / comm.size());
  }
  need_one_for_each_rank(rows.size(), comm, "split sizes");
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

std::ptrdiff_t start_of_own_piece(const Counts& counts, const Communicator& comm) {
  return static_cast<std::ptrdiff_t>(
      std::accumulate(counts.begin(), counts.begin() + comm.rank(), std::size_t{0}));
}

void gather_to_all(Communicator& comm, Staging& staging, Stream stream, at::TensorList input,
                   at::TensorList output) {
  const Buffer to = staging.write(output);
  const ConstBuffer from = staging.read(input);
  comm.all_gather(staging.apart(from, to, comm.rank() * from.count), to, stream);
}

void gather_to_root(Communicator& comm, Staging& staging, Stream stream, const at::Tensor& input,
                    at::TensorList output, int root) {
  const Buffer to = comm.rank() == root ? staging.write(output) : Buffer{};
  const ConstBuffer from = staging.read(input);
  comm.gather(staging.apart(from, to, root * from.count), to, root, stream);
}

void reduce_and_scatter(Communicator& comm, Staging& staging, Stream stream, at::TensorList input,
                        const at::Tensor& output, const c10d::ReduceOp& op) {
  const Buffer to = staging.write(output);
  const ConstBuffer from = staging.apart(staging.read(input), to, -(comm.rank() * to.count));
  comm.reduce_scatter(from, to, staging.reduction(op, output), stream);
}

/// Always the uneven call: a rank whose own pieces are equal cannot know that the others' are.
void exchange_pieces(Communicator& comm, Staging& staging, Stream stream, at::TensorList input,
                     const Counts& sent, at::TensorList output, const Counts& received) {
  const Buffer to = staging.write(output);
  const ConstBuffer from =
      staging.apart(staging.read(input), to, sent == received ? std::optional(0) : std::nullopt);
  comm.all_to_all(from, Pieces{sent}, to, Pieces{received}, stream);
}

template <class Call>
void for_each_pair(at::TensorList inputs, at::TensorList outputs, const Call& call) {
  if (inputs.size() != outputs.size())
    refuse("there are ", inputs.size(), " inputs, but ", outputs.size(), " outputs");
  allfold::group([&] {
    for (std::size_t i = 0; i < inputs.size(); ++i) call(inputs[i], outputs[i]);
  });
}

}  // namespace

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only(tensors);
  if (tensor.is_sparse()) return allreduce_sparse(tensors, options);
  return run(operation(OpType::ALLREDUCE, "allfold:all_reduce", tensor, tensor, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               comm.all_reduce(staging.update(tensor), staging.reduction(options.reduceOp, tensor),
                               stream);
             });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  return run(
      operation(OpType::ALLREDUCE_COALESCED, "allfold:all_reduce", tensors, tensors, options),
      [&](Communicator& comm, Staging& staging, Stream stream) {
        allfold::group([&] {
          for (const at::Tensor& tensor : tensors)
            comm.all_reduce(staging.update(tensor), staging.reduction(options.reduceOp, tensor),
                            stream);
        });
      });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const at::Tensor& tensor = only(tensors);
  return run(operation(OpType::REDUCE, "allfold:reduce", tensor, tensor, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               const int root = checked_rank("the root", options.rootRank);
               const ReduceOp op = staging.reduction(options.reduceOp, tensor);
               if (rank_ != root) return comm.reduce(staging.read(tensor), {}, op, root, stream);
               const Buffer data = staging.update(tensor);
               comm.reduce(data, data, op, root, stream);
             });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  const at::Tensor& output = only(outputs);
  const Tensors& pieces = only(inputs);
  return run(operation(OpType::REDUCE_SCATTER, "allfold:reduce_scatter", pieces, output, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               const Counts counts = piece_counts(pieces, comm);
               if (are_equal(counts))
                 return reduce_and_scatter(comm, staging, stream, pieces, output, options.reduceOp);
               const Buffer to = staging.write(output);
               const ConstBuffer from =
                   staging.apart(staging.read(pieces), to, -start_of_own_piece(counts, comm));
               comm.reduce_scatter(from, Pieces{counts}, to,
                                   staging.reduction(options.reduceOp, output), stream);
             });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  return run(
      operation(OpType::_REDUCE_SCATTER_BASE, "allfold:reduce_scatter", input, output, options),
      [&](Communicator& comm, Staging& staging, Stream stream) {
        reduce_and_scatter(comm, staging, stream, input, output, options.reduceOp);
      });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  return run(operation(OpType::COALESCED, "allfold:reduce_scatter", inputs, outputs, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               for_each_pair(inputs, outputs, [&](const at::Tensor& from, const at::Tensor& to) {
                 reduce_and_scatter(comm, staging, stream, from, to, options.reduceOp);
               });
             });
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const at::Tensor& tensor = only(tensors);
  return run(operation(OpType::BROADCAST, "allfold:broadcast", tensor, tensor, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               const int root = checked_rank("the root", options.rootRank);
               comm.broadcast(rank_ == root ? staging.update(tensor) : staging.write(tensor), root,
                              stream);
             });
}

WorkPtr Backend::allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const at::Tensor& input = only(inputs);
  const Tensors& pieces = only(outputs);
  return run(operation(OpType::ALLGATHER, "allfold:all_gather", input, pieces, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               const Counts counts = piece_counts(pieces, comm);
               if (are_equal(counts)) return gather_to_all(comm, staging, stream, input, pieces);
               const Buffer to = staging.write(pieces);
               const ConstBuffer from =
                   staging.apart(staging.read(input), to, start_of_own_piece(counts, comm));
               comm.all_gather(from, to, Pieces{counts}, stream);
             });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  return run(operation(OpType::_ALLGATHER_BASE, "allfold:all_gather", input, output, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               gather_to_all(comm, staging, stream, input, output);
             });
}

WorkPtr Backend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  Tensors pieces;
  for (const Tensors& list : outputs) pieces.insert(pieces.end(), list.begin(), list.end());
  return run(operation(OpType::ALLGATHER_COALESCED, "allfold:all_gather", inputs, pieces, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               need_one_for_each_rank(outputs.size(), comm, "lists of outputs");
               for (const Tensors& list : outputs) {
                 if (counts_of(list) != counts_of(inputs))
                   refuse("a list of outputs differs in its sizes from the inputs");
               }
               gather_to_all(comm, staging, stream, inputs, pieces);
             });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  return run(operation(OpType::COALESCED, "allfold:all_gather", inputs, outputs, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               for_each_pair(inputs, outputs, [&](const at::Tensor& from, const at::Tensor& to) {
                 gather_to_all(comm, staging, stream, from, to);
               });
             });
}

WorkPtr Backend::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const at::Tensor& input = only(inputs);
  const at::TensorList pieces = rank_ == options.rootRank ? only(outputs) : at::TensorList{};
  return run(operation(OpType::GATHER, "allfold:gather", input, pieces, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               const int root = checked_rank("the root", options.rootRank);
               if (rank_ == root) need_equal_pieces(pieces, comm);
               gather_to_root(comm, staging, stream, input, pieces, root);
             });
}

WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                    const c10d::GatherOptions& options) {
  const at::TensorList result = rank_ == options.rootRank ? output : at::TensorList{};
  return run(operation(OpType::GATHER, "allfold:gather", input, result, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               gather_to_root(comm, staging, stream, input, result,
                              checked_rank("the root", options.rootRank));
             });
}

WorkPtr Backend::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) {
  const at::Tensor& output = only(outputs);
  const at::TensorList pieces = rank_ == options.rootRank ? only(inputs) : at::TensorList{};
  return run(operation(OpType::SCATTER, "allfold:scatter", pieces, output, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               const int root = checked_rank("the root", options.rootRank);
               const Buffer to = staging.write(output);
               if (rank_ != root) return comm.scatter({}, to, root, stream);
               need_equal_pieces(pieces, comm);
               comm.scatter(staging.apart(staging.read(pieces), to, -(root * to.count)), to, root,
                            stream);
             });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return run(operation(OpType::ALLTOALL, "allfold:all_to_all", inputs, outputs, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               exchange_pieces(comm, staging, stream, inputs, piece_counts(inputs, comm), outputs,
                               piece_counts(outputs, comm));
             });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_rows,
                               Sizes& input_rows, const c10d::AllToAllOptions& options) {
  return run(operation(OpType::ALLTOALL_BASE, "allfold:all_to_all", input, output, options),
             [&](Communicator& comm, Staging& staging, Stream stream) {
               exchange_pieces(comm, staging, stream, input, row_counts(input, input_rows, comm),
                               output, row_counts(output, output_rows, comm));
             });
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  translating([&] { gpu_.synchronize(options.device); });
  return run(operation(OpType::BARRIER, "allfold:barrier", {}, {}, options),
             [](Communicator& comm, Staging&, Stream) { comm.barrier(); });
}

/// Every barrier names all the ranks that are late.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  c10d::BarrierOptions blocking = options;
  blocking.asyncOp = false;
  barrier(blocking);
}

}  // namespace allfold::pytorch

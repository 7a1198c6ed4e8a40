// The all-reduce of sparse tensors, which DDP needs for sparse embeddings.
#include <ATen/core/LegacyTypeDispatch.h>

#include <cstring>
#include <thread>

#include "backend.hpp"
#include "errors.hpp"

namespace allfold::pytorch {
namespace {

/// What a rank tells the others first.
struct SparseHeader {
  std::int64_t entries;
  /// Of the whole description, which `text` may cut short.
  std::size_t hash;
  std::array<char, 120> text;
};

static_assert(sizeof(SparseHeader) == sparse_header_bytes);

/// What follows a call waits for the GPU, and must not find its stream held by a failure.
void wait_for_call(const Communicator& comm, c10::Device device) {
  for (bool is_done = device.is_cpu(); !is_done; std::this_thread::yield()) {
    is_done = current_stream(device).query();
    if (const std::optional<Error> error = comm.error()) {
      comm.hold_failed_calls(nullptr);
      error->raise();
    }
  }
}

/// Runs one call to its end, with the copies that it needs.
template <class Body>
void run_step(const Communicator& comm, c10::Device device, const Body& body) {
  Staging staging(device);
  const auto call = body(staging);
  staging.copy_in();
  call();
  wait_for_call(comm, device);
  staging.copy_out();
}

/// How many entries each rank has. It throws if the ranks disagree on anything else.
std::vector<std::int64_t> exchange_headers(Communicator& comm, Stream stream, const at::Tensor& own,
                                           Op op) {
  const std::string description = c10::str("all_reduce(", own.sizes(), " × ", own.dtype(), " with ",
                                           own.sparse_dim(), " sparse dimensions, ", name(op), ")");
  SparseHeader header{own._nnz(), std::hash<std::string>{}(description), {}};
  description.copy(header.text.data(), header.text.size() - 1);
  constexpr std::int64_t bytes = sizeof(SparseHeader);
  const at::Tensor sent = at::from_blob(&header, {bytes}, at::kByte).to(own.device());
  at::Tensor gathered = at::empty({comm.size() * bytes}, sent.options());
  comm.all_gather({sent.const_data_ptr(), bytes, DataType::uint8},
                  {gathered.data_ptr(), gathered.nbytes(), DataType::uint8}, stream);
  wait_for_call(comm, own.device());
  gathered = gathered.cpu();
  std::vector<SparseHeader> headers(comm.size());
  std::memcpy(headers.data(), gathered.const_data_ptr(), gathered.nbytes());
  std::vector<std::int64_t> entries;
  for (SparseHeader& other : headers) {
    other.text.back() = 0;
    const int rank = static_cast<int>(entries.size());
    if (other.hash != headers[0].hash) {
      throw MismatchError(c10::str("rank 0 passed ", headers[0].text.data(), ", rank ", rank,
                                   " passed ", other.text.data()),
                          {0, rank});
    }
    entries.push_back(other.entries);
  }
  return entries;
}

/// Every rank's indices, side by side.
at::Tensor gather_indices(Communicator& comm, Stream stream, const at::Tensor& own,
                          const std::vector<std::int64_t>& entries) {
  std::vector<at::Tensor> pieces;
  pieces.reserve(entries.size());
  for (const std::int64_t count : entries)
    pieces.push_back(at::empty({own.size(0), count}, own.options()));
  run_step(comm, own.device(), [&](Staging& staging) {
    return [&, from = staging.read(own), to = staging.write(pieces)] {
      comm.all_gather(from, to, Pieces{counts_of(pieces)}, stream);
    };
  });
  return at::cat(pieces, 1);
}

/// Each rank pads its values with zeros to every index that any rank has, so the values are
/// reduced as dense ones would be.
void reduce_sparse(Communicator& comm, Stream stream, const at::Tensor& tensor, const ReduceOp& op,
                   Op kind) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const at::Tensor own = tensor.coalesce();
  const at::Tensor indices =
      gather_indices(comm, stream, own._indices(), exchange_headers(comm, stream, own, kind));
  std::vector<std::int64_t> shape = own._values().sizes().vec();
  shape[0] = indices.size(1);
  const at::Tensor padded = at::_sparse_coo_tensor_unsafe(
                                at::cat({own._indices(), indices}, 1),
                                at::cat({own._values(), at::zeros(shape, own._values().options())}),
                                own.sizes(), own.options())
                                .coalesce();
  run_step(comm, own.device(), [&](Staging& staging) {
    return [&, values = staging.update(padded._values())] { comm.all_reduce(values, op, stream); };
  });
  tensor.copy_(padded);
}

}  // namespace

/// On a GPU it blocks, since the size of the result depends on the other ranks.
WorkPtr AllfoldBackend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::Tensor& tensor = only(tensors);
  const bool is_moved = tensor.is_cuda() && !is_on_gpu(tensor.device());
  const at::Tensor operand = is_moved ? tensor.detach().cpu() : tensor;
  const bool async = options.asyncOp && tensor.is_cpu();
  WorkPtr work = run({c10d::OpType::_ALLREDUCE_SPARSE, "sparse_all_reduce", operand, operand, async,
                      options.timeout, true},
                     [&](Staging& staging) {
                       if (!operand.is_sparse())
                         refuse("a sparse all_reduce takes only the COO layout");
                       return [operand, op = staging.reduction(options.reduceOp, operand),
                               kind = op_of(options.reduceOp)](Communicator& comm, Stream stream) {
                         reduce_sparse(comm, stream, operand, op, kind);
                       };
                     });
  if (async) return work;
  if (is_moved) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    tensor.copy_(operand);
  }
  const FuturePtr future = make_future(tensor.device());
  future->markCompleted(tensors);
  return c10d::Work::create_from_future(future);
}

}  // namespace allfold::pytorch

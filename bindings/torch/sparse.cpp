// The all-reduce of sparse tensors, which DDP needs for sparse embeddings.
#include "backend.hpp"

namespace allfold::pytorch {
namespace {

/// Every rank's `columns`, side by side.
at::Tensor gather_columns(Backend& backend, const at::Tensor& columns, Milliseconds timeout) {
  c10d::AllgatherOptions options;
  options.asyncOp = false;
  options.timeout = timeout;
  at::Tensor own_width = at::full({1}, columns.size(1), columns.options());
  at::Tensor widths = at::empty({backend.getSize()}, columns.options());
  backend._allgather_base(widths, own_width, options);
  widths = widths.cpu();
  Backend::Lists pieces(1);
  for (int rank = 0; rank < backend.getSize(); ++rank)
    pieces[0].push_back(
        at::empty({columns.size(0), widths[rank].item<std::int64_t>()}, columns.options()));
  Backend::Tensors own{columns};
  backend.allgather(pieces, own, options);
  return at::cat(pieces[0], 1);
}

}  // namespace

/// Each rank pads its values with zeros to every index that any rank has, so the values are
/// reduced as dense ones would be. It blocks, since the size of the result depends on the other
/// ranks.
WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const at::NoGradGuard untracked;
  const at::Tensor& tensor = only(tensors);
  const at::Tensor own = tensor.coalesce();
  const at::Tensor indices = gather_columns(*this, own._indices(), options.timeout);
  const auto on_indices = [&](const at::Tensor& where, const at::Tensor& values) {
    return at::sparse_coo_tensor(where, values, own.sizes(), own.options());
  };
  Sizes shape = own._values().sizes().vec();
  shape[0] = indices.size(1);
  const at::Tensor padded =
      on_indices(at::cat({own._indices(), indices}, 1),
                 at::cat({own._values(), at::zeros(shape, own._values().options())}))
          .coalesce();
  Tensors values{padded._values()};
  c10d::AllreduceOptions blocking = options;
  blocking.asyncOp = false;
  allreduce(values, blocking);
  tensor.copy_(padded);

  FuturePtr future =
      make_future(tensor.is_cuda() ? std::vector{tensor.device()} : std::vector<c10::Device>{});
  future->markCompleted(tensors);
  return c10d::Work::create_from_future(future);
}

}  // namespace allfold::pytorch

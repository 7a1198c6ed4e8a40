// Allfold as a back end of torch.distributed. docs/pytorch.md is its manual.
#pragma once

#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "gloo_layout.hpp"
#include "gpu.hpp"
#include "post.hpp"

namespace allfold::pytorch {

class Backend final : public c10d::Backend, GlooLayout {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Sizes = std::vector<std::int64_t>;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;
  using OptionsPtr = c10::intrusive_ptr<Options>;
  using Ptr = c10::intrusive_ptr<c10d::Backend>;

  /// Waits for the other ranks. `shrunk`, if it holds a rank, serves the collectives on the CPU.
  Backend(StorePtr store, int rank, int size, Milliseconds timeout, std::string name,
          Communicator shrunk = {});
  ~Backend() override;

  // In collectives.cpp.
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  // NOLINTNEXTLINE(modernize-use-override): only the newer releases have it.
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options);
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_rows,
                        Sizes& input_rows, const c10d::AllToAllOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;

  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  bool supportsSplitting() const override { return true; }
  Ptr split(const StorePtr& store, const std::vector<int>& ranks,
            const OptionsPtr& options) override;
  bool supportsShrinking() const override { return true; }
  Ptr shrink(const Sizes& excluded, int flags, const OptionsPtr& options) override;
  void eagerConnectSingleDevice(at::Device device) override;

  const std::string getBackendName() const override { return name_; }
  OptionsPtr getBackendOptions() override;
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void setTimeout(Milliseconds timeout) override;
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

 private:
  /// What has been issued since `startCoalescing`. Only messages on a GPU need to wait for its end.
  struct Batch {
    std::vector<WorkPtr> started;
    std::vector<Message> waiting;
  };

  /// Null, unless the operation is asynchronous.
  WorkPtr run(Operation operation, Calls calls);
  WorkPtr run_on_host(const Operation& operation, Calls calls);
  WorkPtr transfer(const Message& message, int tag);
  /// Adds `work` to the open batch, and says whether there is one.
  bool joins_batch(const WorkPtr& work);
  int checked_rank(const char* name, std::int64_t rank) const;
  template <class Visit>
  void each_communicator(const Visit& visit);

  std::string name_;
  Seat seat_;
  Link host_;
  std::shared_ptr<Post> post_;
  Gpu gpu_{seat_, host_.comm};
  std::atomic<std::uint64_t> collectives_{0};
  std::mutex batch_mutex_;
  std::optional<Batch> batch_;
};

/// The one element of a list that PyTorch once allowed to have one for each GPU.
template <class Element>
const Element& only(const std::vector<Element>& list) {
  TORCH_CHECK_WITH(DistBackendError, list.size() == 1,
                   "allfold: a rank passes one tensor, or one list, not ", list.size());
  return list[0];
}

}  // namespace allfold::pytorch

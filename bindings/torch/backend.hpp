// Allfold as a back end of torch.distributed. docs/pytorch.md is its manual.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "allocator.hpp"
#include "batch.hpp"
#include "collective_queue.hpp"
#include "gpu.hpp"
#include "tag_matcher.hpp"

namespace allfold::pytorch {

/// What PyTorch reads of a back end that it takes for its own Gloo.
///
/// If a group is called "gloo", DDP's logger casts its back end to ProcessGroupGloo, unchecked, and
/// reads `options_->threads`. That pointer is among the first members after c10d::Backend, at a
/// place that varies with the release, and Gloo's headers are not shipped. So this base stands
/// there, and each of its pointers leads to Gloo's default number of threads at every offset.
class GlooLayout {
  template <std::size_t size, class Value>
  static constexpr std::array<Value, size> filled(Value value) {
    std::array<Value, size> values{};
    values.fill(value);
    return values;
  }

  static inline const std::array<int, 256> options = filled<256>(2);
  [[maybe_unused]] std::array<const int*, 16> pointers_ = filled<16>(options.data());
};

class AllfoldBackend final : public c10d::Backend, GlooLayout {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Sizes = std::vector<std::int64_t>;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;
  using OptionsPtr = c10::intrusive_ptr<Options>;
  using Ptr = c10::intrusive_ptr<c10d::Backend>;

  /// Whether the calling thread is handling an exception, or Python is on its way out. A group that
  /// is destroyed then does not wait for its peers.
  static inline std::function<bool()> is_program_ending;

  /// Waits for the other ranks. `name` is "allfold" or "gloo". `shrunk`, if it holds a rank, serves
  /// the collectives on the CPU.
  AllfoldBackend(StorePtr store, int rank, int size, Milliseconds timeout, const std::string& name,
                 Communicator shrunk = {});
  ~AllfoldBackend() override;

  /// Null for a blocking operation, except under the name of Gloo, which always gives a work.
  WorkPtr run(TorchOperation operation, Prepare prepare);

  /// What PyTorch's tools are to call the group. It has no effect after the first operation.
  void identify(GroupIdentity identity);

  /// The communicator that serves the collectives on tensors of `device`, if there is one yet.
  [[nodiscard]] std::shared_ptr<const Communicator> communicator_for(c10::Device device) const;

  // In collectives.cpp.
  /// As `Communicator::check_equal`, but it returns the divergence.
  std::optional<Error> check_equal(const at::Tensor& tensor);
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

  /// Gloo gives a work for each message of a batch.
  bool supportsCoalescing() const override { return !is_gloo_; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  bool supportsSplitting() const override { return true; }
  Ptr split(const StorePtr& store, const std::vector<int>& ranks,
            const OptionsPtr& options) override;
  bool supportsShrinking() const override { return true; }
  Ptr shrink(const Sizes& excluded, int flags, const OptionsPtr& options) override;
  void eagerConnectSingleDevice(at::Device device) override;

  bool supportsTensorAlloc(c10::DeviceIndex /*device*/) override { return true; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;

  const std::string getBackendName() const override { return name(); }
  OptionsPtr getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_number_; }
  void setTimeout(Milliseconds timeout) override;
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

 private:
  [[nodiscard]] const char* name() const { return is_gloo_ ? "gloo" : "allfold"; }
  /// Gloo moves a GPU's tensors through the host, so its ranks may differ in where theirs are.
  [[nodiscard]] bool is_on_gpu(c10::Device device) const { return device.is_cuda() && !is_gloo_; }

  WorkPtr run_on_cpu(const TorchOperation& operation, Prepare prepare, const FlightRecord& entry);
  WorkPtr run_barrier(bool async, Milliseconds timeout);
  void finish_gpu_work(std::optional<c10::Device> device);
  WorkPtr transfer(c10d::OpType type, Tensors& tensors, int peer, int tag);
  /// Adds the work that `issue` gives to this thread's batch, if it has one open.
  template <class Issue>
  WorkPtr in_batch(const Issue& issue);
  WorkPtr exchange_batch(std::span<const GpuMessage> messages);
  const GroupIdentity& identity();
  FlightRecord record(const TorchOperation& operation);
  int checked_rank(const char* name, std::int64_t rank) const;

  const OwningProcess owner_;
  const bool is_gloo_;
  const OptionsPtr options_;
  StorePtr store_;
  std::atomic<Milliseconds> timeout_;
  std::shared_ptr<TagMatcher> messages_;
  std::shared_ptr<CollectiveQueue> collectives_;
  std::shared_ptr<GpuOperations> gpu_;
  std::shared_ptr<TensorAllocator> allocator_ = std::make_shared<TensorAllocator>();
  OpenBatches batches_;
  std::atomic<std::uint64_t> sequence_number_{0};
  std::atomic<std::uint64_t> message_number_{0};
  std::once_flag is_identified_;
  std::atomic<bool> has_identity_{false};
  std::shared_ptr<RecordedGroup> recorded_group_;
};

/// The one element of a list that PyTorch once allowed to have one for each GPU.
template <class Element>
const Element& only(const std::vector<Element>& list) {
  TORCH_CHECK_WITH(DistBackendError, list.size() == 1,
                   "allfold: a rank passes one tensor, or one list, not ", list.size());
  return list[0];
}

}  // namespace allfold::pytorch

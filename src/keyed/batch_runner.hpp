// Turns collectives that are ready into calls on this node's ranks of one communicator.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "allfold/communicator.hpp"
#include "allfold/memory.hpp"
#include "keyed/gpu.hpp"
#include "keyed/submission.hpp"

namespace allfold::keyed {

/// Small collectives of one kind, type, operator and root are packed into one call. No bit can
/// tell, since a result depends on neither a message's size nor an element's place in it.
class BatchRunner {
 public:
  using OnDone = std::function<void(std::span<UsePtr>)>;

  /// `comms` has the ranks of `layout`, and outlives the runner.
  BatchRunner(const NodeLayout& layout, std::span<Communicator> comms);

  /// Reorders the batch as every node does, and runs it. Tells of each part that has finished.
  void run(UseBatch& batch, const OnDone& on_done);
  /// After a failure: waits until the GPU has let go of the buffers.
  void abandon() noexcept;

 private:
  /// One device's share of the work.
  struct DeviceWork {
    Device device;
    /// Null on the CPU.
    std::unique_ptr<GpuQueue> queue;
    std::vector<CopyRange> copies;
  };

  struct RankCall {
    Communicator* comm;
    DeviceWork* work;
    Allocation<std::byte> staging;
    ConstBuffer input;
    Buffer output;
    ReduceOp op;
  };

  [[nodiscard]] bool is_small(const CollectiveRequest& request) const;
  [[nodiscard]] std::size_t next_step(std::span<const UsePtr> uses) const;
  void follow_streams(std::span<const UsePtr> uses);
  void run_alone(const KeyUse& use);
  void run_packed(std::span<const UsePtr> uses);
  void flush_copies();
  void call(const CollectiveRequest& request);
  void wait();

  const bool on_gpu_;
  /// Bytes in a packed call's longer buffer.
  const std::size_t capacity_;
  std::vector<DeviceWork> devices_;
  std::vector<RankCall> calls_;
};

}  // namespace allfold::keyed

// Turns collectives that are ready into calls on this node's ranks of one communicator.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "allfold/communicator.hpp"
#include "allfold/memory.hpp"
#include "keyed/arrival.hpp"
#include "keyed/gpu.hpp"

namespace allfold::keyed {

/// Small collectives of one kind, type, operator and root are packed into one call. No bit can
/// tell, since a result depends on neither a message's size nor an element's place in it.
class Runner {
 public:
  using OnDone = std::function<void(std::span<UsePtr>)>;

  /// `comms` has the ranks of `seats`, and outlives the runner.
  Runner(const Seats& seats, std::span<Communicator> comms);

  /// Reorders the batch as every node does, and runs it. Tells of each part that has finished.
  void run(Batch& batch, const OnDone& on_done);
  /// After a failure: waits until the GPU has let go of the buffers.
  void abandon() noexcept;

 private:
  /// One device's share of the work.
  struct Lane {
    Device device;
    /// Null on the CPU.
    std::unique_ptr<GpuQueue> queue;
    std::vector<Move> moves;
  };

  struct Member {
    Communicator* comm;
    Lane* lane;
    Allocation<std::byte> staging;
    ConstBuffer input;
    Buffer output;
    ReduceOp op;
  };

  [[nodiscard]] bool is_small(const Claim& claim) const;
  [[nodiscard]] std::size_t next_step(std::span<const UsePtr> uses) const;
  void follow_streams(std::span<const UsePtr> uses);
  void run_alone(const Use& use);
  void run_packed(std::span<const UsePtr> uses);
  void flush_moves();
  void call(const Claim& claim);
  void wait();

  const bool on_gpu_;
  /// Bytes in a packed call's longer buffer.
  const std::size_t capacity_;
  std::vector<Lane> lanes_;
  std::vector<Member> members_;
};

}  // namespace allfold::keyed

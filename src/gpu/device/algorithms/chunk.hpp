// One block carries out a schedule's operations for one chunk. Hops are those of the lane's channel
// among the host's ranks, and transfers go to the proxy.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/fold.hpp"
#include "gpu/device/algorithms/program.hpp"
#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/channel.hpp"
#include "gpu/device/protocol/proxy_slot.hpp"

namespace allfold::algorithms {

/// A block that is `refused` has given up before it wrote anything.
enum class ChunkOutcome : std::uint8_t { finished, paused, failed, refused };

/// Every thread makes the same calls.
template <protocol::ThreadBlock T>
class ScheduledChunk {
 public:
  ALLFOLD_HOST_DEVICE ScheduledChunk(T& block, const GpuTask& task, std::uint32_t chunk)
      : block_(block),
        task_(task),
        channel_(block, task.at, static_cast<int>(chunk % task.channels), 0, false),
        chunk_(chunk) {}

  /// Starts in the operation at which an earlier kernel paused for the `pauses`-th time in this
  /// chunk, or with 0 at the beginning.
  ALLFOLD_HOST_DEVICE ChunkOutcome run(std::uint32_t pauses) {
    if (!task_.is_message() && !channel_.open([&](int peer) { return header_for(peer); }))
      return ChunkOutcome::refused;
    std::uint32_t at = 0;
    for (std::uint32_t passed = 0; passed < pauses; ++at)
      passed += program().operation(at).blocks() ? 1 : 0;

    ChunkOutcome outcome = ChunkOutcome::finished;
    for (bool must_wait = pauses != 0;; must_wait = true) {
      if (must_wait && !finish_waiting(program().operation(at - 1))) return ChunkOutcome::failed;
      if (must_wait && at == program().early_start_at) block_.let_next_kernel_start();
      if (!run_until_blocked(at)) return ChunkOutcome::failed;
      if (at++ == program().operations) break;
      if (!task_.pause) continue;
      outcome = ChunkOutcome::paused;
      break;
    }
    if (!task_.is_message()) channel_.close();
    return outcome;
  }

  /// Once it has finished: the chunks that the host's ranks must all run.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t chunks_on_host() const {
    if (!has_pairwise_counts(task_.kind())) return program().chunks;
    std::uint64_t longest = task_.span;
    for (int peer = 0; peer < task_.at.ranks(); ++peer)
      longest = std::max(longest, std::uint64_t{channel_.header_from(peer).span});
    return (longest + program().step_bytes - 1) / program().step_bytes;
  }

 private:
  using Operation = plan::ScheduleOperation;

  [[nodiscard]] ALLFOLD_HOST_DEVICE const Program& program() const { return program_of(block_); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE int slot_number() const {
    return task_.is_message() ? program().first_slot + block_.workspace().index : channel_.index();
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE DataType type() const { return task_.at.signature.type(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::ProxySlot<T> slot() const {
    return {block_, task_.at, program().proxy, slot_number()};
  }

  /// In an uneven all-to-all, the size of a piece stands in for the count.
  [[nodiscard]] ALLFOLD_HOST_DEVICE Signature signature_for(int peer, bool sends) const {
    Signature signature = task_.at.signature;
    if (has_pairwise_counts(task_.kind())) {
      const int rank = program().member(peer);
      const ByteRange piece = sends ? task_.route.sent_to(rank) : task_.route.received_from(rank);
      signature.count = piece.bytes / size_of(type());
    }
    return signature;
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::Header header_for(int peer) const {
    return {signature_for(peer, true), 0,      task_.span, task_.in_place,
            program().input_for(peer), nullptr};
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* staged(int owner, std::uint32_t epoch) const {
    return task_.at.scratch.slot(owner, 0, 0, 0) +
           std::size_t{program().proxy.staging_bytes} * (2 * channel_.index() + epoch % 2);
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* address(const Operation& operation,
                                                       int index) const {
    using enum plan::BufferKind;
    const plan::BufferRef& ref = program().ref(operation, index);
    const protocol::ProxyEndpoint& proxy = program().proxy;
    const std::byte* callers = ref.buffer == input ? task_.input : task_.output;
    switch (ref.buffer) {
      case scratch:
        return proxy.scratch + std::size_t{proxy.scratch_bytes} * slot_number() + ref.offset;
      case network:
        return (program().uses_network_on_gpu ? proxy.network_on_gpu : proxy.network) +
               proxy.network_at(slot_number()) + ref.offset;
      case staging: return this->staged(task_.at.rank, channel_.epoch() + 1) + ref.offset;
      case plan::BufferKind::staged: return this->staged(ref.owner, channel_.epoch()) + ref.offset;
      case offered:
        callers = channel_.header_from(ref.owner).input;
        if (callers == nullptr) return this->staged(ref.owner, channel_.epoch()) + ref.staged_at;
        break;
      default: break;
    }
    return const_cast<std::byte*>(callers) + ref.offset +
           std::size_t{chunk_} * operation.length.stride * size_of(type());
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t bytes_of(const Operation& operation) const {
    if (operation.kind == plan::OperationKind::offer && program().inputs_at != 0) return 0;
    const bool is_partial = program().ref(operation, 0).partial;
    return operation.length.in_chunk(chunk_) *
           size_of(is_partial ? partial_type(type(), task_.at.signature.op()) : type());
  }

  /// Leaves `at` on the next operation that blocks, which it has begun, or else at the end.
  ALLFOLD_HOST_DEVICE bool run_until_blocked(std::uint32_t& at) {
    while (at < program().operations) {
      const Operation& operation = program().operation(at);
      if (operation.is_copy()) {
        copy(at);
      } else if (operation.kind == plan::OperationKind::fold) {
        fold(operation);
        ++at;
      } else if (operation.kind == plan::OperationKind::wait) {
        return true;
      } else if (has_read_in_place_ && !inputs_are_intact()) {
        return false;
      } else if (operation.kind == plan::OperationKind::hop) {
        channel_.send(/*publish=*/true);
        return true;
      } else if (!post(at)) {
        return false;
      }
    }
    return true;
  }

  ALLFOLD_HOST_DEVICE bool finish_waiting(const Operation& operation) {
    if (operation.kind == plan::OperationKind::wait) return slot().wait();
    if (!channel_.receive([&](int peer) { return signature_for(peer, false); }, false))
      return false;
    // Inputs are read between the first hop and the second. A kernel that pauses reads none in
    // place.
    has_read_in_place_ = false;
    for (int peer = 0; peer < task_.at.ranks() && !has_hopped_; ++peer)
      has_read_in_place_ |= peer != task_.at.rank && channel_.header_from(peer).input != nullptr;
    has_hopped_ = true;
    return true;
  }

  /// A rank that gives up may overwrite its input, and says that it has failed before it does. So
  /// this comes after reading such an input, and before passing on anything that follows from it.
  ALLFOLD_HOST_DEVICE bool inputs_are_intact() {
    const protocol::Endpoint& at = task_.at;
    block_.sync();
    bool is_intact = true;
    for (int peer = block_.thread(); peer < at.ranks() && is_intact; peer += block_.threads()) {
      if (peer == at.rank || channel_.header_from(peer).input == nullptr) continue;
      block_.fence(at.system_scope);
      if (block_.read(at.scratch.progress(peer).failed) != 0)
        is_intact = protocol::wait_for(block_, at, peer, [] { return false; });
    }
    return block_.sync_all(is_intact);
  }

  /// Makes the copies in a row together, so that their loads overlap.
  ALLFOLD_HOST_DEVICE void copy(std::uint32_t& at) {
    const std::uint32_t first = at;
    std::uint32_t longest = 0;
    for (; at < program().operations && at - first < protocol::max_ranks &&
           program().operation(at).is_copy();
         ++at)
      longest = std::max(longest, bytes_of(program().operation(at)));
    if (longest == 0) return;
    block_.copy(static_cast<int>(at - first), longest, [&](int index) {
      const Operation& operation = program().operation(first + index);
      return protocol::ByteMove{address(operation, 0), address(operation, 1), bytes_of(operation)};
    });
  }

  ALLFOLD_HOST_DEVICE void fold(const Operation& operation) {
    const std::uint32_t count = operation.length.in_chunk(chunk_);
    if (count == 0) return;
    const protocol::FoldShape shape{.type = type(),
                                    .op = task_.at.signature.op(),
                                    .ranks = program().proxy.ranks,
                                    .sources = operation.refs - 1,
                                    .count = count,
                                    .scalar = read_scalar(type(), task_.scalar)};
    block_.fold(shape, [&](int index) {
      return FoldBuffer{address(operation, index), program().ref(operation, index).partial};
    });
  }

  /// Posts the transfers in a row together, so that they share a fence.
  ALLFOLD_HOST_DEVICE bool post(std::uint32_t& at) {
    const protocol::ProxyEndpoint& proxy = program().proxy;
    const auto is_needed = [&](std::uint32_t index) {
      return chunk_ == 0 || program().operation(index).length.in_chunk(chunk_) != 0;
    };
    std::uint32_t next = at;
    std::uint32_t count = 0;
    for (; at < program().operations && count < proxy.queue_entries / 2 &&
           program().operation(at).is_transfer();
         ++at)
      count += is_needed(at) ? 1 : 0;
    return count == 0 || slot().post(channel_.index() % proxy.connections, count, [&] {
      while (!is_needed(next)) ++next;
      const Operation& operation = program().operation(next++);
      return protocol::TransferRequest{
          .signature = task_.at.signature,
          .call = task_.at.call,
          .total = operation.length.total,
          .offset = static_cast<std::uint32_t>(proxy.network_at(slot_number()) +
                                               program().ref(operation, 0).offset),
          .bytes = bytes_of(operation),
          .serial = task_.at.serial,
          .peer = operation.peer,
          .slot = static_cast<std::uint8_t>(slot_number()),
          .lane = static_cast<std::uint8_t>(channel_.index() & 0x3F),
          .sends = operation.kind == plan::OperationKind::send,
          .on_gpu = program().uses_network_on_gpu};
    });
  }

  T& block_;
  const GpuTask& task_;
  protocol::GpuChannel<T> channel_;
  std::uint32_t chunk_;
  bool has_hopped_ = false;
  bool has_read_in_place_ = false;
};

}  // namespace allfold::algorithms

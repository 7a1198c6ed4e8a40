// One block carries out a program's steps for one chunk. Hops are those of the lane's channel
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

  /// Starts in the step at which an earlier kernel paused for the `pauses`-th time in this
  /// chunk, or with 0 at the beginning.
  ALLFOLD_HOST_DEVICE ChunkOutcome run(std::uint32_t pauses) {
    if (!task_.is_message() && !channel_.open([&](int peer) { return header_for(peer); }))
      return ChunkOutcome::refused;
    std::uint32_t at = 0;
    for (std::uint32_t passed = 0; passed < pauses; ++at) passed += step(at).blocks() ? 1 : 0;

    ChunkOutcome outcome = ChunkOutcome::finished;
    for (bool must_wait = pauses != 0;; must_wait = true) {
      if (must_wait && !finish_waiting(step(at - 1))) return ChunkOutcome::failed;
      if (must_wait && at == program().early_start_at) block_.let_next_kernel_start();
      if (!run_until_blocked(at)) return ChunkOutcome::failed;
      if (at++ == program().steps) break;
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
  /// For `placed_from_`. No buffer is within `most_placed` after it.
  static constexpr std::uint32_t none_placed = ~0U - ProgramWorkspace::most_placed;

  [[nodiscard]] ALLFOLD_HOST_DEVICE ProgramWorkspace& work() const {
    return program_workspace(block_);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const ProgramStep& step(std::uint32_t index) const {
    return work().template item<ProgramStep>(sizeof(Program), index);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const ProgramBuffer& buffer(std::uint32_t index) const {
    return work().template item<ProgramBuffer>(program().buffers_at, index);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const PlacedBuffer& placed(std::uint32_t index) const {
    return work().placed[index - placed_from_];
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const Program& program() const { return work().program; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE int slot_number() const {
    return task_.is_message() ? program().first_slot + work().index : channel_.index();
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE DataType type() const { return task_.at.signature.type(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::ProxySlot<T> slot() const {
    return {block_, task_.at, program().proxy, slot_number()};
  }

  /// In an uneven all-to-all, the size of a piece stands in for the count.
  [[nodiscard]] ALLFOLD_HOST_DEVICE Signature signature_for(int peer, bool sends) const {
    Signature signature = task_.at.signature;
    if (has_pairwise_counts(task_.kind())) {
      const auto rank =
          static_cast<int>(work().template item<std::uint64_t>(program().members_at, peer));
      const ByteRange piece = sends ? task_.route.sent_to(rank) : task_.route.received_from(rank);
      signature.count = piece.bytes / size_of(type());
    }
    return signature;
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::Header header_for(int peer) const {
    const std::uint32_t inputs_at = program().inputs_at;
    const std::byte* input =
        inputs_at != 0 ? work().template item<const std::byte*>(inputs_at, peer) : nullptr;
    return {signature_for(peer, true), 0, task_.span, task_.in_place, input, nullptr};
  }

  /// `first_epoch` is the channel's as the chunk began.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* address_of(const ProgramBuffer& buffer,
                                                          std::uint32_t first_epoch) const {
    using enum plan::BufferKind;
    const protocol::ProxyEndpoint& proxy = program().proxy;
    if (buffer.kind == scratch)
      return proxy.scratch + proxy.scratch_bytes * channel_.index() + buffer.offset;
    if (buffer.kind == network) {
      return (program().uses_network_on_gpu ? proxy.network_on_gpu : proxy.network) +
             proxy.network_at(slot_number()) + buffer.offset;
    }
    const std::byte* callers = buffer.kind == input ? task_.input : task_.output;
    if (buffer.kind >= staged) {
      callers = buffer.kind == offered && has_read_in_place_
                    ? channel_.header_from(buffer.rank).input
                    : nullptr;
      const std::uint32_t slot = 2 * channel_.index() + (first_epoch + buffer.hop) % 2;
      if (callers == nullptr)
        return task_.at.scratch.slot(buffer.rank, 0, 0, 0) +
               (proxy.staging_bytes * slot + buffer.staged_at);
    }
    return const_cast<std::byte*>(callers) + buffer.offset +
           std::size_t{chunk_} * buffer.length.stride * buffer.width;
  }

  /// Works out where the buffers are, from those of `step` on.
  ALLFOLD_HOST_DEVICE void place_buffers(const ProgramStep& step) {
    placed_from_ = step.first_buffer;
    const std::uint32_t count =
        std::min(program().buffers - placed_from_, +ProgramWorkspace::most_placed);
    block_.sync();
    for (std::uint32_t index = block_.thread(); index < count; index += block_.threads()) {
      const ProgramBuffer own = buffer(placed_from_ + index);
      const bool is_left_out = own.is_offer && program().inputs_at != 0;
      work().placed[index] = {address_of(own, channel_.epoch() - step.hops_before),
                              is_left_out ? 0 : own.length.in_chunk(chunk_) * own.width,
                              own.partial};
    }
    block_.sync();
  }

  /// Leaves `at` on the next step that blocks, which it has begun, or else at the end.
  ALLFOLD_HOST_DEVICE bool run_until_blocked(std::uint32_t& at) {
    for (; at < program().steps; ++at) {
      const ProgramStep& own = step(at);
      const StepKind kind = own.kind;
      if (kind == StepKind::wait) return true;
      if (kind >= StepKind::transfers && has_read_in_place_ && !inputs_are_intact()) return false;
      if (kind == StepKind::hop) {
        channel_.send(/*publish=*/true);
        return true;
      }
      if (own.first_buffer + own.buffers - placed_from_ > ProgramWorkspace::most_placed)
        place_buffers(own);
      if (kind == StepKind::copies) {
        copy(own);
      } else if (kind == StepKind::fold) {
        fold(own);
      } else if (!post(own)) {
        return false;
      }
    }
    return true;
  }

  ALLFOLD_HOST_DEVICE bool finish_waiting(const ProgramStep& step) {
    if (step.kind == StepKind::wait) return slot().wait();
    if (!channel_.receive([&](int peer) { return signature_for(peer, false); }, false))
      return false;
    // Inputs are read between the first hop and the second.
    bool is_staged = true;
    for (int peer = block_.thread(); peer < task_.at.ranks() && step.hops_before == 0;
         peer += block_.threads())
      is_staged &= peer == task_.at.rank || channel_.header_from(peer).input == nullptr;
    has_read_in_place_ = !block_.sync_all(is_staged);
    if (has_read_in_place_) placed_from_ = none_placed;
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

  ALLFOLD_HOST_DEVICE void copy(const ProgramStep& step) {
    block_.copy(static_cast<int>(step.buffers / 2), step.longest, [&](int index) {
      const PlacedBuffer& to = placed(step.first_buffer + 2 * index);
      return protocol::ByteMove{to.data, (&to)[1].data, to.bytes};
    });
  }

  ALLFOLD_HOST_DEVICE void fold(const ProgramStep& step) {
    const std::uint32_t count = buffer(step.first_buffer).length.in_chunk(chunk_);
    if (count == 0) return;
    const Op op = task_.at.signature.op();
    const protocol::FoldShape shape{
        .rule = {type(), program().result_type, op, program().leaves,
                 op == Op::premul_sum ? read_scalar(type(), task_.scalar) : 0},
        .sources = static_cast<int>(step.buffers - 1),
        .count = count};
    block_.fold(shape, [&](int index) {
      const PlacedBuffer& own = placed(step.first_buffer + index);
      return FoldBuffer{own.data, own.partial};
    });
  }

  ALLFOLD_HOST_DEVICE bool post(const ProgramStep& step) {
    const protocol::ProxyEndpoint& proxy = program().proxy;
    const auto is_needed = [&](std::uint32_t index) {
      return chunk_ == 0 || placed(index).bytes != 0;
    };
    std::uint32_t count = step.buffers;
    for (std::uint32_t index = 0; index < step.buffers && chunk_ != 0; ++index)
      count -= is_needed(step.first_buffer + index) ? 0 : 1;
    std::uint32_t next = step.first_buffer;
    return count == 0 || slot().post(channel_.index() % proxy.connections, count, [&] {
      while (!is_needed(next)) ++next;
      const ProgramBuffer& own = buffer(next);
      return protocol::TransferRequest{
          .signature = task_.at.signature,
          .call = task_.at.call,
          .total = own.length.total,
          .offset = static_cast<std::uint32_t>(proxy.network_at(slot_number()) + own.offset),
          .bytes = placed(next++).bytes,
          .serial = task_.at.serial,
          .peer = own.rank,
          .slot = static_cast<std::uint8_t>(slot_number()),
          .lane = static_cast<std::uint8_t>(channel_.index() & 0x3F),
          .sends = own.is_sent,
          .on_gpu = program().uses_network_on_gpu};
    });
  }

  T& block_;
  const GpuTask& task_;
  protocol::GpuChannel<T> channel_;
  std::uint32_t chunk_;
  /// The first buffer that has been placed.
  std::uint32_t placed_from_ = none_placed;
  bool has_read_in_place_ = false;
};

}  // namespace allfold::algorithms

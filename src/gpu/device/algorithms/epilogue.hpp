// What a block does around its share of a call. It counts the call at the start, where that costs
// no time, and if the call fails, it sees to it that the output cannot pass for a result.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/epoch.hpp"
#include "gpu/device/protocol/wait_log.hpp"

namespace allfold::algorithms {

/// Visits the parts of the output that a call writes. In place, a rank's own piece is only read.
template <class Visit>
ALLFOLD_HOST_DEVICE void for_each_written(CallKind kind, const KernelRoute& route,
                                          const std::byte* input, std::byte* output, int rank,
                                          int ranks, const Visit& visit) {
  const bool reduces = is_reduction(kind);
  for (int from = 0; from < ranks; ++from) {
    const ByteRange piece = route.received_from(from);
    const bool stays = from == rank && route.input.only != RouteSide::nobody &&
                       input + route.sent_to(rank).offset == output + piece.offset;
    if (piece.bytes != 0 && (reduces ? from == rank : !stays))
      visit(output + piece.offset, piece.bytes);
  }
}

ALLFOLD_HOST_DEVICE protocol::CallCounter& counter_of(const GpuTask& task) {
  protocol::DeviceProgress& progress = task.at.progress();
  if (!task.is_message()) return progress.collectives;
  return (task.kind() == CallKind::send ? progress.sends : progress.receives)[task.peer];
}

template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void count_in_one_thread(T& block, const protocol::Endpoint& at,
                                             protocol::CallCounter& counter) {
  block.add(counter.begun, 1);
  protocol::count_replay(block, {&at.progress().replays, at.replay_weight});
}

/// For block `index`, once the earlier kernels have ended. The last threads have an epoch to take.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void count_call(T& block, const protocol::Endpoint& at,
                                    protocol::CallCounter& counter, int index) {
  if (index == 0 && block.thread() == 0) count_in_one_thread(block, at, counter);
}

/// Sets all bits, which in every floating-point type is a NaN, in one of `parts` of a buffer.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void fill_ones(T& block, std::byte* data, std::size_t bytes, std::size_t part,
                                   std::size_t parts) {
  constexpr std::size_t width = sizeof(protocol::Vector);
  const protocol::Vector ones{~0U, ~0U, ~0U, ~0U};
  const std::size_t head = std::min(-reinterpret_cast<std::uintptr_t>(data) % width, bytes);
  if (block.thread() == block.threads() - 1 && head != 0) block.store(data, head, ones);
  ALLFOLD_KEEP_LOOP
  for (std::size_t at = head + (part * block.threads() + block.thread()) * width; at < bytes;
       at += parts * block.threads() * width) {
    block.store(data + at, bytes - at, ones);
  }
}

/// The same for what the call of `rank` writes.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void fill_written(T& block, const GpuTask& task, int rank, int ranks,
                                      std::size_t part, std::size_t parts) {
  for_each_written(
      task.kind(), task.route, task.input, task.output, rank, ranks,
      [&](std::byte* data, std::size_t bytes) { fill_ones(block, data, bytes, part, parts); });
}

/// For one thread. `begun` counts the call that has failed.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void record_first_failure(T& block, const GpuTask& task,
                                              protocol::CallCounter& counter, std::uint64_t begun) {
  block.write(counter.call, task.at.call);
  protocol::write_signature(block, counter.signature, task.at.serial.toggled(task.at.signature));
  block.write(counter.first_failed, begun);
  block.fence(task.at.system_scope);
}

/// One thread keeps the kernel of a failed call from ending for as long as the host asks.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void hold_stream(T& block, const protocol::Endpoint& at) {
  protocol::Mailbox& mailbox = at.mailbox();
  if (block.read(mailbox.hold) == 0) return;
  block.write(mailbox.holding, 1);
  while (block.read(mailbox.hold) != 0) {
  }
}

/// What follows a block's share of a call if the call has failed, or another is in the same kernel.
template <protocol::ThreadBlock T>
class Epilogue {
 public:
  ALLFOLD_HOST_DEVICE Epilogue(T& block, const GpuTask& task, int index, int blocks)
      : block_(block), task_(task), index_(index), blocks_(blocks) {}

  /// For a block that has finished its share of a task that `is_followed`.
  ALLFOLD_HOST_DEVICE void await_other_blocks() {
    block_.sync();
    if (leads()) {
      using protocol::CallCounter;
      CallCounter& counter = counter_of(task_);
      block_.fence(task_.at.system_scope);
      const std::uint64_t before = block_.read(counter.arrivals) / CallCounter::unit;
      block_.add(counter.arrivals, index_ == 0 ? CallCounter::unit - (blocks_ - 1) : 1);
      while (block_.read(counter.arrivals) / CallCounter::unit == before &&
             block_.read(counter.first_failed) == 0) {
      }
      block_.fence(task_.at.system_scope);
    }
    block_.sync();
  }

  ALLFOLD_HOST_DEVICE void give_up() {
    give_up([&](std::size_t part, std::size_t parts) {
      fill_written(block_, task_, task_.at.rank, task_.at.ranks(), part, parts);
    });
  }

  /// `fill(part, parts)` fills a part of the output. A call that pauses leaves the rest to its last
  /// kernel, which is refused too.
  template <class Fill>
  ALLFOLD_HOST_DEVICE void give_up(const Fill& fill) {
    protocol::close_epochs(block_, task_.at);
    if (task_.pause) return;
    // Other blocks may have finished their shares of the first call that fails, and so fill
    // nothing.
    const bool is_first = !block_.sync_all(!leads() || !record_if_first());
    fill(is_first ? 0 : index_, is_first ? 1 : std::min(blocks_, task_.channels));
    if (leads()) hold_stream(block_, task_.at);
    block_.sync();
  }

 private:
  /// `abort` promises to drain the streams within a second. An epoch stays taken for this long only
  /// by the next kernel, which has started under PDL and will send nothing.
  static constexpr std::uint64_t longest_wait = 40 * T::grace_nanoseconds;

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool leads() const {
    return block_.thread() == block_.threads() - 1;
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint64_t& cell(int channel) const {
    const protocol::Endpoint& at = task_.at;
    if (!task_.is_message()) return at.scratch.epoch_cell(at.rank, channel).word;
    protocol::QueueControl& control = at.scratch.queue_control(at.rank, task_.peer, channel);
    return task_.kind() == CallKind::send ? control.sent.word : control.received.word;
  }

  /// Whether no failure was on record. By the time that one is, no block uses that call's buffers.
  ALLFOLD_HOST_DEVICE bool record_if_first() {
    protocol::CallCounter& counter = counter_of(task_);
    block_.fence(task_.at.system_scope);
    if (block_.read(counter.first_failed) != 0) return false;
    let_other_blocks_stop();
    const std::uint64_t begun = block_.read(counter.begun);
    block_.fence(task_.at.system_scope);
    // Once another block has recorded it, the next call may have begun.
    if (block_.read(counter.first_failed) != 0) return true;
    record_first_failure(block_, task_, counter, begun);
    return true;
  }

  ALLFOLD_HOST_DEVICE void let_other_blocks_stop() {
    using protocol::EpochCell;
    for (int channel = index_; channel < task_.channels; channel += blocks_)
      block_.fetch_or(cell(channel), EpochCell::abandoned);
    const bool is_alone = blocks_ == 1 || task_.channels == 1;
    if (is_alone && task_.choice.protocol != Protocol::direct) return;
    std::uint64_t start = block_.nanoseconds();
    for (int channel = 0; channel < task_.channels; ++channel) {
      while ((block_.read(cell(channel)) & (EpochCell::taken | EpochCell::abandoned)) ==
                 EpochCell::taken &&
             block_.nanoseconds() - start < longest_wait) {
      }
    }
    // A block that finishes returns its epoch while its last stores are still under way.
    for (start = block_.nanoseconds(); block_.nanoseconds() - start < T::grace_nanoseconds;)
      block_.read(cell(0));
  }

  T& block_;
  const GpuTask& task_;
  int index_;
  int blocks_;
};

/// For a kernel that runs one collective, with a block for each channel. Every thread comes here,
/// with the same `finished` as the rest of its block.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE void finish_share(T& block, const GpuTask& task, int channel, bool finished) {
  if (!finished) [[unlikely]]
    Epilogue(block, task, channel, task.channels).give_up();
}

}  // namespace allfold::algorithms

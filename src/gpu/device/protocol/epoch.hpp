// Epochs number the hops of a channel and the chunks of a queue. They live in device memory,
// because a graph replays a kernel with the arguments that it had when it was captured.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/scratch.hpp"
#include "gpu/device/protocol/wait.hpp"

namespace allfold::protocol {

template <ThreadBlock T>
constexpr std::uint32_t next_epoch(std::uint32_t epoch) {
  return (epoch + 1) & T::epoch_mask;
}

/// Whether `epoch` is `goal` or shortly after it.
template <ThreadBlock T>
constexpr bool has_reached(std::uint64_t epoch, std::uint32_t goal) {
  return ((epoch - goal) & T::epoch_mask) <= T::epoch_mask / 2;
}

/// Takes the epoch out of `cell`, unless it is in use or closed. All threads call it, and get the
/// same.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool try_take_epoch(T& block, EpochCell& cell, std::uint32_t& epoch) {
  std::uint64_t& shared = block.shared_word();
  bool found = true;
  // The first threads have other work to start.
  if (block.thread() == block.threads() - 1) {
    const std::uint64_t word = block.fetch_or(cell.word, EpochCell::taken);
    shared = word;
    found = word < EpochCell::taken;
  }
  if (!block.sync_all(found)) return false;
  epoch = static_cast<std::uint32_t>(shared);
  return true;
}

/// The same once all earlier kernels have ended, so that a second kernel cannot use it at the same
/// time.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool take_epoch(T& block, const Endpoint& at, EpochCell& cell,
                                    std::uint32_t& epoch) {
  if (try_take_epoch(block, cell, epoch)) [[likely]]
    return true;
  if (block.thread() == block.threads() - 1 && (block.shared_word() & EpochCell::closed) == 0) {
    block.write(at.mailbox().overlapping_call, at.call);
    wait_for_stop(block, at);
  }
  block.sync();
  return false;
}

/// Puts `epoch` in place of the one that the block took last. A cell that was closed stays so.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void return_epoch(T& block, EpochCell& cell, std::uint32_t epoch) {
  if (block.thread() == block.threads() - 1)
    block.flip(cell.word, block.shared_word() ^ epoch ^ EpochCell::taken);
}

/// Keeps the rank from starting anything more. It costs a healthy call no look at a flag.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void close_epochs(T& block, const Endpoint& at) {
  if (block.sync_all(has_failed(block, at))) return;
  for (std::uint32_t cell = block.thread(); cell < at.scratch.epoch_cells();
       cell += block.threads())
    block.fetch_or(at.scratch.any_epoch_cell(at.rank, cell).word, EpochCell::closed);
  block.fence(at.system_scope);
  block.sync();
  if (block.thread() == block.threads() - 1) block.write(at.progress().failed, 1);
}

}  // namespace allfold::protocol

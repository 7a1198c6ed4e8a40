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

/// For a block that has found its cell closed, or in use by another kernel.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void report_refused_epoch(T& block, const Endpoint& at) {
  if (block.thread() == block.threads() - 1 && (block.shared_word() & EpochCell::closed) == 0) {
    block.write(at.mailbox().overlapping_call, at.call);
    wait_for_stop(block, at);
  }
  block.sync();
}

/// The same as `try_take_epoch` once all earlier kernels have ended, so that a second kernel cannot
/// use it at the same time.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool take_epoch(T& block, const Endpoint& at, EpochCell& cell,
                                    std::uint32_t& epoch) {
  if (try_take_epoch(block, cell, epoch)) [[likely]]
    return true;
  report_refused_epoch(block, at);
  return false;
}

/// Works out what `take_epoch` will give, while the kernel ahead may still run. That one must have
/// taken its epochs, and will return each `hops` later unless it fails. False if the cell is
/// closed.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool predict_epoch(T& block, EpochCell& cell, std::uint32_t hops,
                                       std::uint32_t& epoch) {
  // Threads may read it before and after its return, and still agree.
  const std::uint64_t word = block.read(cell.word);
  epoch = (word + ((word & EpochCell::taken) != 0 ? hops : 0)) & T::epoch_mask;
  return block.sync_all((word & EpochCell::closed) == 0);
}

/// For the block's last thread: takes a predicted epoch, unless that was wrong.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool confirm_epoch(T& block, EpochCell& cell, std::uint32_t epoch) {
  const std::uint64_t word = block.fetch_or(cell.word, EpochCell::taken);
  block.shared_word() = word;
  return word == epoch;
}

/// After a barrier: whether the block has taken the epoch that comes before `hop`.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool holds_epoch_before(T& block, const Endpoint& at, std::uint32_t hop) {
  if (block.shared_word() == ((hop - 1) & T::epoch_mask)) return true;
  report_refused_epoch(block, at);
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

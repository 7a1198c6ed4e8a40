// Epochs number the hops of a channel and the chunks of a queue. They live in device memory,
// because a graph replays a kernel with the arguments that it had when it was captured.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/scratch.hpp"
#include "gpu/device/protocol/wait.hpp"

namespace allfold::protocol {

template <Team T>
constexpr std::uint32_t next_epoch(std::uint32_t epoch) {
  return (epoch + 1) & T::epoch_mask;
}

/// Whether `epoch` is `goal` or shortly after it.
template <Team T>
constexpr bool has_reached(std::uint64_t epoch, std::uint32_t goal) {
  return ((epoch - goal) & T::epoch_mask) <= T::epoch_mask / 2;
}

/// Takes the epoch out of `cell`, unless it is in use or closed. All lanes call it, and get the
/// same.
template <Team T>
ALLFOLD_HOST_DEVICE bool try_take_epoch(T& team, EpochCell& cell, std::uint32_t& epoch) {
  std::uint64_t& shared = team.shared_word();
  bool found = true;
  // The first lanes have other work to start.
  if (team.lane() == team.lanes() - 1) {
    const std::uint64_t word = team.fetch_or(cell.word, EpochCell::taken);
    shared = word;
    found = word < EpochCell::taken;
  }
  if (!team.sync_all(found)) return false;
  epoch = static_cast<std::uint32_t>(shared);
  return true;
}

/// The same once all earlier kernels have ended, so that a second kernel cannot use it at the same
/// time.
template <Team T>
ALLFOLD_HOST_DEVICE bool take_epoch(T& team, const Endpoint& at, EpochCell& cell,
                                    std::uint32_t& epoch) {
  if (try_take_epoch(team, cell, epoch)) [[likely]]
    return true;
  if (team.lane() == team.lanes() - 1 && (team.shared_word() & EpochCell::closed) == 0) {
    team.write(at.mailbox().overlapping_call, at.call);
    wait_for_stop(team, at);
  }
  team.sync();
  return false;
}

/// Puts `epoch` in place of the one that the team took last. A cell that was closed stays so.
template <Team T>
ALLFOLD_HOST_DEVICE void return_epoch(T& team, EpochCell& cell, std::uint32_t epoch) {
  if (team.lane() == team.lanes() - 1)
    team.flip(cell.word, team.shared_word() ^ epoch ^ EpochCell::taken);
}

/// Keeps the rank from starting anything more. It costs a healthy call no look at a flag.
template <Team T>
ALLFOLD_HOST_DEVICE void close_epochs(T& team, const Endpoint& at) {
  if (team.sync_all(has_failed(team, at))) return;
  for (std::uint32_t cell = team.lane(); cell < at.scratch.epoch_cells(); cell += team.lanes())
    team.fetch_or(at.scratch.any_epoch_cell(at.rank, cell).word, EpochCell::closed);
  team.fence(at.far);
  team.sync();
  if (team.lane() == team.lanes() - 1) team.write(at.progress().failed, 1);
}

}  // namespace allfold::protocol

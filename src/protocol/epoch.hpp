// Epochs number the hops of a channel and the chunks of a queue. They live in device memory,
// because a graph replays a kernel with the arguments that it had when it was captured.
#pragma once

#include <cstdint>

#include "protocol/scratch.hpp"
#include "protocol/wait.hpp"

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

/// What a cell holds while its epoch is in use. Its halves differ, unlike an epoch's.
inline constexpr std::uint64_t taken = 1;

/// Takes the epoch out of `cell`, if it is there and the rank has not failed. All lanes call it,
/// and get the same.
template <Team T>
ALLFOLD_HOST_DEVICE bool try_take_epoch(T& team, const Endpoint& at, EpochCell& cell,
                                        std::uint32_t& epoch) {
  std::uint64_t& shared = team.shared_word();
  bool found = true;
  // The first lanes have other work to start.
  if (team.lane() == team.lanes() - 1) {
    const std::uint64_t word = team.exchange(cell.word, taken);
    const bool failed = has_failed(team, at);
    shared = word;
    found = word != taken && !failed;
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
  if (try_take_epoch(team, at, cell, epoch)) [[likely]]
    return true;
  if (team.lane() == team.lanes() - 1 && !has_failed(team, at)) {
    team.write(at.mailbox().overlapping_call, at.call);
    wait_for_stop(team, at);
  }
  team.sync();
  return false;
}

template <Team T>
ALLFOLD_HOST_DEVICE void return_epoch(T& team, EpochCell& cell, std::uint32_t epoch) {
  if (team.lane() == team.lanes() - 1) team.write(cell.word, std::uint64_t{epoch} << 32U | epoch);
}

}  // namespace allfold::protocol

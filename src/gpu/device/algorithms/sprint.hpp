// The commonest short call, a one-shot all-reduce of whole vectors in one round, in a fifth of the
// instructions of express.hpp: the number of ranks is a constant. It too sends what `run_task`
// would.
#pragma once

#include <cstdint>

#include "gpu/device/algorithms/conclude.hpp"
#include "gpu/device/algorithms/express.hpp"

namespace allfold::algorithms {

/// For a task that `can_go_express`.
inline bool can_sprint(const Task& task) {
  const int ranks = task.at.ranks();
  return task.kind() == CallKind::all_reduce && (ranks == 2 || ranks == 4 || ranks == 8) &&
         task.choice == Choice{Algorithm::one_shot, Protocol::ll} &&
         !task.has_round(1, task.span) && is_in_whole_vectors(task);
}

/// It needs the lanes that `Express` does. `reduce(vectors)` gives the reduction of `Ranks`.
/// False on failure.
template <int Ranks, protocol::Team T, class Reduce>
ALLFOLD_HOST_DEVICE bool sprint(T& team, const Task& task, int channel, const Reduce& reduce) {
  const protocol::Endpoint& at = task.at;
  protocol::Inboxes<T> inboxes(team, at, channel);
  const std::uint32_t lane = team.lane();
  const std::uint32_t offset = channel * task.chunk + lane * sizeof(Vector);
  const bool has_vector = lane * sizeof(Vector) < task.chunk;
  const bool has_data = has_vector && offset < static_cast<std::uint32_t>(task.span);
  if (has_data) team.prefetch(task.input + offset);
  const bool is_open = task.follows_sprint && inboxes.try_open();
  team.await_earlier_kernels();

  const Vector own = has_data ? team.load_whole(task.input + offset) : Vector{};
  // Last, since the next kernel waits for all that comes before.
  const auto count = [&](bool finished) {
    count_call(team, at.progress().collectives, channel);
    return finished;
  };
  if (!is_open && !inboxes.open()) [[unlikely]]
    return count(false);
  inboxes.start_hop();
  Vector vectors[Ranks] = {};
  const bool received = has_vector
                            ? inboxes.exchange_with_all(protocol::data_at + lane, own, vectors)
                            : exchange_signature(team, at, inboxes, Ranks);
  if (!inboxes.end_hop(received)) [[unlikely]]
    return count(false);
  // The next kernel takes longer to start than the epoch takes to return.
  team.let_next_kernel_start();
  if (has_data) team.store_whole(task.output + offset, reduce(vectors));
  inboxes.close();
  return count(true);
}

}  // namespace allfold::algorithms

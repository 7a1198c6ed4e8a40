// The commonest short call, a one-shot all-reduce in one round, in a fifth of the
// instructions of ll.hpp: the most ranks are a constant. It too sends what `run_task` would. A
// barrier runs as such a call with no data.
#pragma once

#include <cstdint>

#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/ll.hpp"

namespace allfold::algorithms {

/// It needs the threads that `LlCollective` does. Each exchanges one vector of `type` with all
/// ranks, which it gets from `load(offset)`, after a `prefetch(offset)`. `store(offset, vectors)`
/// takes `Most`, of which those beyond the last rank are `negative_zeros`. False on failure.
template <int Most, protocol::ThreadBlock T, class Prefetch, class Load, class Store>
ALLFOLD_HOST_DEVICE bool exchange_vectors(T& block, const GpuTask& task, int channel, DataType type,
                                          const Prefetch& prefetch, const Load& load,
                                          const Store& store) {
  const protocol::Endpoint& at = task.at;
  protocol::Inboxes<T> inboxes(block, at, channel);
  const std::uint32_t thread = block.thread();
  const std::uint32_t offset = channel * task.chunk + thread * sizeof(Vector);
  const bool has_vector = thread * sizeof(Vector) < task.chunk;
  const bool has_data = has_vector && offset < static_cast<std::uint32_t>(task.span);
  if (has_data) prefetch(offset);
  const bool is_open = task.predecessor == Predecessor::fixed_rank_ll && inboxes.try_open();
  block.await_earlier_kernels();

  const Vector own = has_data ? load(offset) : Vector{};
  // Last, since the next kernel waits for all that comes before.
  const auto count = [&](bool finished) {
    count_call(block, at, at.progress().collectives, channel);
    return finished;
  };
  if (!is_open && !inboxes.open()) [[unlikely]]
    return count(false);
  inboxes.start_hop();
  Vector vectors[Most] = {};
  const Vector padding = protocol::negative_zeros(type);
  const bool received =
      has_vector ? inboxes.exchange_with_all(protocol::data_at + thread, own, padding, vectors)
                 : exchange_signature(block, at, inboxes, at.ranks());
  if (!inboxes.end_hop(received)) [[unlikely]]
    return count(false);
  // The next kernel takes longer to start than the epoch takes to return.
  block.let_next_kernel_start();
  if (has_data) store(offset, vectors);
  inboxes.close();
  return count(true);
}

/// Whether the buffers are aligned, and end with a whole vector.
inline bool has_whole_vectors(const GpuTask& task) {
  const auto address = [](const void* data) { return reinterpret_cast<std::uintptr_t>(data); };
  return (address(task.input) | address(task.output) | task.span) % sizeof(Vector) == 0;
}

/// `reduce(vectors)` gives their reduction. `IsWhole` needs `has_whole_vectors`.
template <int Most, bool IsWhole, protocol::ThreadBlock T, class Reduce>
ALLFOLD_HOST_DEVICE bool fixed_rank_ll(T& block, const GpuTask& task, int channel,
                                       const Reduce& reduce) {
  return exchange_vectors<Most>(
      block, task, channel, task.at.signature.type(),
      [&](std::uint32_t offset) { block.prefetch(task.input + offset); },
      [&](std::uint32_t offset) {
        return IsWhole ? block.load_whole(task.input + offset)
                       : block.load(task.input + offset, task.span - offset);
      },
      [&](std::uint32_t offset, const Vector(&vectors)[Most]) {
        if constexpr (IsWhole) {
          block.store_whole(task.output + offset, reduce(vectors));
        } else {
          block.store(task.output + offset, task.span - offset, reduce(vectors));
        }
      });
}

}  // namespace allfold::algorithms

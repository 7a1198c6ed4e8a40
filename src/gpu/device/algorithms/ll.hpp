// One-shot and two-shot with packets, for short messages, where a GPU's time goes to running each
// instruction once. Each thread keeps one vector of every rank in registers, from the caller's
// input to the caller's output. It sends just what `run_task` would, so each rank may choose it for
// itself (plan/gpu_selector.hpp).
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/epilogue.hpp"
#include "gpu/device/algorithms/task.hpp"
#include "gpu/device/protocol/inbox.hpp"

namespace allfold::algorithms {

using protocol::register_ranks;
using protocol::Vector;

/// How many threads carry a task's data.
constexpr std::uint32_t data_threads(std::uint32_t chunk, bool ll128, std::uint32_t warp_lanes) {
  return ll128 ? protocol::positions_for(chunk, warp_lanes) : chunk / sizeof(Vector);
}

/// For a header that is late or wrong. It is out of line to keep the usual path short.
template <protocol::ThreadBlock T>
ALLFOLD_OUT_OF_LINE bool await_header(T block, const protocol::Endpoint& at, int channel,
                                      std::uint32_t epoch, int peer, std::uint32_t index) {
  const std::uint64_t begin = T::logs_waits ? block.nanoseconds() : 0;
  protocol::Inboxes<T> inboxes(block, at, channel, epoch);
  Vector data;
  if (!inboxes.template receive</*LogsWait=*/false>(
          peer, index, [&] { return at.signature; }, data))
    return false;
  if constexpr (T::logs_waits) {
    if (index == 0 && channel == 0 && !at.time_sliced) protocol::log_wait(block, at, begin, peer);
  }
  return true;
}

/// The share of the headers of a thread that has no data. Only the signature matters to these
/// calls.
template <protocol::ThreadBlock T>
ALLFOLD_HOST_DEVICE bool exchange_signature(T& block, const protocol::Endpoint& at,
                                            protocol::Inboxes<T>& inboxes, int ranks) {
  const std::uint32_t from_last = block.threads() - 1 - block.thread();
  if (from_last >= (ranks - 1) * protocol::header_vectors) return true;
  const int peer = at.peer_at(from_last / protocol::header_vectors + 1);
  const std::uint32_t index = from_last % protocol::header_vectors;
  Vector data = numeric::bits_as<Vector>(at.signature);
  inboxes.send(peer, index, data);
  if (protocol::wait_briefly<T, true>([&] { return inboxes.look(peer, index, data); }) &&
      (index != 0 || numeric::bits_as<Signature>(data) == at.signature)) [[likely]]
    return true;
  return await_header(block, at, inboxes.channel(), inboxes.epoch(), peer, index);
}

/// Threads take the data from the first thread up, and the headers from the last thread down: the
/// block must have enough for both.
template <protocol::ThreadBlock T, bool Ll128>
class LlCollective {
 public:
  ALLFOLD_HOST_DEVICE LlCollective(T& block, const GpuTask& task, int channel)
      : block_(block), task_(task), inboxes_(block, task.at, channel) {}

  /// `reduce(vectors)` gives the reduction of the first `task.at.ranks()`. False on failure.
  template <class Reduce>
  ALLFOLD_HOST_DEVICE bool run(const Reduce& reduce) {
    const protocol::Endpoint& at = task_.at;
    const bool counts = inboxes_.channel() == 0 && thread() == 0;
    // This costs nothing while the kernel ahead still runs.
    if (counts) {
      protocol::count_replay(block_, {&at.progress().replays, at.replay_weight});
      if constexpr (T::logs_waits) block_.prefetch(reinterpret_cast<const std::byte*>(at.key));
    }
    block_.await_earlier_kernels();
    const std::uint32_t round_bytes = task_.channels * task_.chunk;
    bool second_hop = false;
    for (std::uint32_t start = 0;;) {
      offset_ = start + inboxes_.channel() * task_.chunk + own_vector() * sizeof(Vector);
      if (!second_hop) load();
      // Only now, so that the first loads are under way meanwhile.
      if (start == 0 && !second_hop) {
        if (counts) block_.add(at.progress().collectives.begun, 1);
        if (!inboxes_.open()) return false;
      }
      if (!exchange()) return false;
      block_.let_next_kernel_start();
      if (second_hop || !is_reduction(task_.kind())) {
        store_each();
      } else if (const Vector result = reduce(vectors_); two_shot()) {
        fill(result);
      } else if (has_data() && task_.route.output.only != RouteSide::nobody) {
        block_.store(task_.output + offset_, bytes() - offset_, result);
      }
      second_hop = two_shot() && !second_hop;
      if (!second_hop && (start += round_bytes) >= span()) break;
    }
    inboxes_.close();
    return true;
  }

 private:
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool two_shot() const {
    return task_.choice.algorithm == Algorithm::two_shot;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t bytes() const { return task_.route.bytes; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t span() const { return task_.span; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t thread() const { return block_.thread(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t own_vector() const {
    return Ll128 ? protocol::vector_held_at(thread()) : thread();
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_vector() const {
    return own_vector() * sizeof(Vector) < task_.chunk &&
           !(Ll128 && protocol::holds_epoch(thread()));
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_data() const {
    return has_vector() && offset_ < span();
  }

  template <class Visit>
  ALLFOLD_HOST_DEVICE void for_each_rank(const Visit& visit) {
    // A GPU can index registers only with constants.
    ALLFOLD_UNROLL
    for (int rank = 0; rank < register_ranks; ++rank) {
      if (rank == task_.at.ranks()) break;
      visit(rank, vectors_[rank]);
    }
  }

  /// Visits each rank's vector that has a place in a buffer, with its offset.
  template <class Visit>
  ALLFOLD_HOST_DEVICE void for_each_piece(RouteSide side, const Visit& visit) {
    const std::uint32_t stride = side.whole && !two_shot() ? 0 : span();
    const std::uint32_t end = two_shot() ? bytes() : ~0U;
    const bool everyone = two_shot() || side.only == RouteSide::everyone;
    for_each_rank([&](int rank, Vector& vector) {
      const std::uint32_t offset = rank * stride + offset_;
      if (offset < end && (everyone || side.only == rank)) visit(vector, offset);
    });
  }

  ALLFOLD_HOST_DEVICE void fill(Vector value) {
    for (Vector& vector : vectors_) vector = value;
  }

  ALLFOLD_HOST_DEVICE void load() {
    const RouteSide side = task_.route.input;
    if (!has_data() || side.only == RouteSide::nobody) return;
    if (side.whole && !two_shot())
      return fill(block_.load(task_.input + offset_, bytes() - offset_));
    for_each_piece(side, [&](Vector& vector, std::uint32_t offset) {
      vector = block_.load_whole(task_.input + offset);
    });
  }

  ALLFOLD_HOST_DEVICE void store_each() {
    if (!has_data() || task_.route.output.only == RouteSide::nobody) return;
    for_each_piece(task_.route.output, [&](const Vector& vector, std::uint32_t offset) {
      block_.store_whole(task_.output + offset, vector);
    });
  }

  /// Swaps each peer's vector for the one that it has for this rank.
  ALLFOLD_HOST_DEVICE bool exchange() {
    inboxes_.start_hop();
    const bool has_data = thread() < data_threads(task_.chunk, Ll128, T::warp_lanes);
    return inboxes_.end_hop(has_data
                                ? exchange_data()
                                : exchange_signature(block_, task_.at, inboxes_, task_.at.ranks()));
  }

  ALLFOLD_HOST_DEVICE bool exchange_data() {
    Vector kept{};
    for_each_rank([&](int rank, const Vector& vector) {
      if (rank == task_.at.rank) {
        kept = vector;
      } else if constexpr (Ll128) {
        inboxes_.send_ll128(rank, thread(), vector);
      } else {
        inboxes_.send(rank, protocol::data_at + thread(), vector);
      }
    });
    // It leaves naming the late peers to the header's threads.
    return protocol::wait_for<Ll128>(block_, task_.at, task_.at.rank, [&] {
      fill(kept);
      const bool first = look_for_batch<0>();
      // A warp's lanes must not part ways.
      if (task_.at.ranks() <= batch || (!Ll128 && !first)) return first;
      return look_for_batch<batch>() && first;
    });
  }

  /// With no branch between them, a batch's loads are in flight together. So it also reads inboxes
  /// that it has no use for.
  template <int First>
  ALLFOLD_HOST_DEVICE bool look_for_batch() {
    bool complete = true;
    ALLFOLD_UNROLL
    for (int rank = First; rank < First + batch; ++rank) {
      const bool wanted = rank < task_.at.ranks() && rank != task_.at.rank;
      Vector data;
      const int sender = wanted ? rank : task_.at.rank;
      complete &= (Ll128 ? inboxes_.look_ll128(sender, thread(), data)
                         : inboxes_.look(sender, protocol::data_at + thread(), data)) |
                  !wanted;
      vectors_[rank] = wanted ? data : vectors_[rank];
    }
    return complete;
  }

  static constexpr int batch = register_ranks / 2;

  T& block_;
  const GpuTask& task_;
  protocol::Inboxes<T> inboxes_;
  /// Where in each piece this thread is.
  std::uint32_t offset_ = 0;
  Vector vectors_[register_ranks] = {};
};

}  // namespace allfold::algorithms

// A collective straight between the callers' buffers, if every rank has registered its own
// (zero_copy_hops.hpp). The usual ones have loops that keep whole vectors in registers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/zero_copy_hops.hpp"

namespace allfold::algorithms {

/// Every thread makes the same calls.
template <protocol::ThreadBlock T>
class ZeroCopyCollective {
 public:
  using Vector = protocol::Vector;

  ALLFOLD_HOST_DEVICE ZeroCopyCollective(T& block, const ZeroCopyTask& zero_copy, int channel)
      : block_(block),
        zero_copy_(zero_copy),
        task_(zero_copy.task),
        hops_(block, zero_copy.task, channel),
        thread_(block.thread()) {}

  /// `run_loop(*this)` calls the member below that the task's `loop` names. `run_declined()` makes
  /// the call with staging. False on failure.
  template <class RunLoop, class RunDeclined>
  ALLFOLD_HOST_DEVICE bool run(const RunLoop& run_loop, const RunDeclined& run_declined) {
    ZeroCopyState state = zero_copy_.loop != ZeroCopyLoop::any ? run_loop(*this) : offer_any();
    if (state <= ZeroCopyState::misaligned) {
      for_each_chunk([&](std::size_t at, std::uint32_t bytes) {
        is_reduction(task_.kind()) ? reduce_any(at, bytes) : copy_any(at, bytes);
      });
      state = release(zero_copy_.peers_write);
    }
    if (state == ZeroCopyState::finished) return true;
    hops_.withdraw(state, zero_copy_.peers_write);
    if (state != ZeroCopyState::declined) return false;
    const bool finished = run_declined();
    hops_.end_declined();
    return finished;
  }

  // These serve up to `Most` ranks. `reduce(vectors)` reduces that many, of which those beyond the
  // last rank are `padding`.

  template <int Most, class Reduce>
  ALLFOLD_HOST_DEVICE ZeroCopyState sum(Vector padding, const Reduce& reduce) {
    const auto store = [&](const PeerBuffers(&buffers)[Most], std::size_t at,
                           const Vector(&inputs)[Most]) ALLFOLD_INLINE {
      const Vector result = reduce(inputs);
      ALLFOLD_UNROLL
      for (const PeerBuffers& each : buffers) {
        if (each.output != nullptr) block_.store_whole(each.output + at, result);
      }
    };
    return run_vectors<Most>(padding, zero_copy_.peers_write, store);
  }

  /// Both of two ranks reduce the whole buffer, of which a channel's share fits in its registers.
  /// That writes to no peer, and so saves a fence.
  template <class Reduce>
  ALLFOLD_HOST_DEVICE ZeroCopyState sum_whole(const Reduce& reduce) {
    constexpr int depth = plan::register_ranks / 2;
    const std::uint32_t start = zero_copy_.chunk * hops_.channel();
    const std::uint32_t end = std::min<std::uint32_t>(start + zero_copy_.chunk, zero_copy_.bytes);
    const std::uint32_t first = start + thread_ * sizeof(Vector);
    std::byte* const output = task_.output + first;
    if (const ZeroCopyState state = offer(0); state != ZeroCopyState::accepted) [[unlikely]]
      return state;
    Vector inputs[depth][2];
    ALLFOLD_UNROLL
    for (int i = 0; i < depth * 2; ++i) {
      if (first + i / 2 * stride() < end)
        inputs[i / 2][i % 2] =
            block_.load_whole(buffers_of(i % 2).input + first + i / 2 * stride());
    }
    Vector results[depth];
    ALLFOLD_UNROLL
    for (int i = 0; i < depth; ++i) {
      if (first + i * stride() >= end) break;
      results[i] = reduce(inputs[i]);
    }
    block_.sync();
    hops_.release(/*has_written=*/false);
    const auto store = [&]() ALLFOLD_INLINE {
      ALLFOLD_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (first + i * stride() < end) block_.store_whole(output + i * stride(), results[i]);
      }
    };
    if (!task_.in_place) store();
    const ZeroCopyState state = hops_.await_release();
    if (task_.in_place && state == ZeroCopyState::finished) store();
    return state;
  }

  template <int Most>
  ALLFOLD_HOST_DEVICE ZeroCopyState gather() {
    // In place, peers are reading this rank's own piece.
    const int kept = task_.in_place ? task_.at.rank : -1;
    const auto store = [&](const PeerBuffers(&)[Most], std::size_t at,
                           const Vector(&inputs)[Most]) ALLFOLD_INLINE {
      ALLFOLD_UNROLL
      for (int rank = 0; rank < Most; ++rank) {
        if (is_rank<Most>(rank) && rank != kept)
          block_.store_whole(task_.output + rank * zero_copy_.bytes + at, inputs[rank]);
      }
    };
    return run_vectors<Most>({}, /*writes_to_peers=*/false, store);
  }

 private:
  [[nodiscard]] ALLFOLD_HOST_DEVICE int ranks() const { return task_.at.ranks(); }
  template <int Most>
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool is_rank(int rank) const {
    return rank <= Most / 2 || rank < ranks();
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t stride() const {
    return block_.threads() * sizeof(Vector);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE PeerBuffers buffers_of(int rank) const {
    return offered_by<PeerBuffers>(block_, rank, buffers_part);
  }

  ALLFOLD_HOST_DEVICE ZeroCopyState offer(std::uint64_t scalar) {
    const Vector buffers = numeric::bits_as<Vector>(zero_copy_.buffers[hops_.own().rank]);
    const Vector detail{static_cast<std::uint32_t>(scalar),
                        static_cast<std::uint32_t>(scalar >> 32U), 0, 0};
    return hops_.exchange_offers(hops_.own().part == buffers_part ? buffers : detail);
  }
  ALLFOLD_HOST_DEVICE ZeroCopyState offer_any() {
    if (task_.scalar.address != nullptr) block_.await_earlier_kernels();
    return offer(read_scalar(task_.at.signature.type(), task_.scalar));
  }

  ALLFOLD_HOST_DEVICE ZeroCopyState release(bool has_written) {
    block_.sync();
    hops_.release(has_written);
    return hops_.await_release();
  }

  template <class Visit>
  ALLFOLD_HOST_DEVICE void for_each_chunk(const Visit& visit) {
    const std::size_t step = std::size_t{zero_copy_.chunk} * task_.channels;
    ALLFOLD_KEEP_LOOP
    for (std::size_t at = std::size_t{zero_copy_.chunk} * hops_.channel(); at < zero_copy_.bytes;
         at += step)
      visit(at, std::min<std::size_t>(zero_copy_.chunk, zero_copy_.bytes - at));
  }

  /// The whole call. It calls `store(buffers, offset, vectors)` with a vector of each rank's input.
  /// The channels take turns with what a block loads at once, which keeps them on neighbouring
  /// memory.
  template <int Most, class Store>
  ALLFOLD_HOST_DEVICE ZeroCopyState run_vectors(Vector padding, bool writes_to_peers,
                                                const Store& store) {
    constexpr int depth = plan::register_ranks / Most;
    const std::uint32_t chunk = std::min(zero_copy_.chunk, depth * stride());
    const std::uint32_t own = thread_ * sizeof(Vector);
    if (const ZeroCopyState state = offer(0); state != ZeroCopyState::accepted) [[unlikely]]
      return state;
    PeerBuffers buffers[Most] = {};
    ALLFOLD_UNROLL
    for (int rank = 0; rank < Most; ++rank) {
      if (is_rank<Most>(rank)) buffers[rank] = buffers_of(rank);
    }
    ALLFOLD_KEEP_LOOP
    for (std::size_t at = chunk * hops_.channel() + own; own < chunk && at < zero_copy_.bytes;
         at += chunk * task_.channels) {
      const auto has = [&](int i) {
        return i == 0 || (own + i * stride() < chunk && at + i * stride() < zero_copy_.bytes);
      };
      // With no branch between them, all the loads are in flight together.
      Vector inputs[depth][Most];
      ALLFOLD_UNROLL
      for (int i = 0; i < depth * Most; ++i) {
        Vector& input = inputs[i / Most][i % Most];
        if (!is_rank<Most>(i % Most)) {
          input = padding;
        } else if (has(i / Most)) {
          input = block_.load_whole(buffers[i % Most].input + at + i / Most * stride());
        }
      }
      ALLFOLD_UNROLL
      for (int i = 0; i < depth; ++i) {
        if (!has(i)) break;
        store(buffers, at + i * stride(), inputs[i]);
      }
    }
    return release(writes_to_peers);
  }

  ALLFOLD_HOST_DEVICE void reduce_any(std::size_t at, std::size_t bytes) {
    const auto operand = [&](int rank) {
      return protocol::RankOperand{buffers_of(rank).input + at,
                                   block_.workspace().headers_in[rank].scalar};
    };
    const auto output = [&](int i) {
      std::byte* buffer = buffers_of(task_.at.peer_at(i)).output;
      return buffer != nullptr ? buffer + at : nullptr;
    };
    const Signature& call = task_.at.signature;
    block_.reduce(call.type(), call.op(), ranks(), operand, zero_copy_.peers_write ? ranks() : 1,
                  output, bytes);
  }

  ALLFOLD_HOST_DEVICE void copy_any(std::size_t at, std::size_t bytes) {
    const RouteSide side = task_.route.output;
    block_.copy(side.only == RouteSide::everyone ? ranks() : 1, bytes, [&](int i) {
      const int from = side.only == RouteSide::everyone ? task_.at.peer_at(i) : side.only;
      return protocol::ByteMove{task_.output + (side.whole ? 0 : from * zero_copy_.bytes) + at,
                                buffers_of(from).input + at, bytes};
    });
  }

  T& block_;
  const ZeroCopyTask& zero_copy_;
  const GpuTask& task_;
  ZeroCopyHops<T> hops_;
  std::uint32_t thread_;
};

}  // namespace allfold::algorithms

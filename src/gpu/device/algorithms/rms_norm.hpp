// All-reduce with residual and RMSNorm in one kernel. A block takes whole rows. In one-shot, every
// rank normalizes all of them. In two-shot, each normalizes its own slice of the rows, and the
// others get its results. Either reads the inputs in place if every rank offers that, and otherwise
// from the ranks' slots.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "gpu/device/algorithms/norm_task.hpp"
#include "gpu/device/algorithms/zero_copy_hops.hpp"

namespace allfold::algorithms {

/// A block for each channel, whose threads all make the same calls.
template <protocol::ThreadBlock T>
class FusedNormCall {
 public:
  using Vector = protocol::Vector;

  ALLFOLD_HOST_DEVICE FusedNormCall(T& block, const NormTask& fused, int channel)
      : block_(block),
        fused_(fused),
        task_(fused.task),
        norm_(fused.norm),
        hops_(block, fused.task, channel) {}

  /// `attempt(*this)` calls one of the three members below, or returns `declined` for a call that
  /// is staged in rounds. `normalize` takes `NormRows`.
  template <class Attempt, class Normalize>
  ALLFOLD_HOST_DEVICE void run(const Attempt& attempt, const Normalize& normalize) {
    using enum ZeroCopyState;
    const ZeroCopyState state = attempt(*this);
    if (state == finished) return;
    if (fused_.makes_offer || state == failed_before_offers)
      hops_.withdraw(state, /*peers_write=*/fused_.algorithm == Algorithm::two_shot);
    if (state == declined) {
      const bool has_finished = run_staged(normalize);
      if (fused_.makes_offer) hops_.end_declined();
      if (has_finished) return;
    }
    give_up(block_, fused_, hops_.channel());
  }

  /// One-shot for a task that `is_short`. With offers, it gives the inputs back while it computes.
  /// `normalize` takes `HookedRows`.
  template <class Normalize>
  ALLFOLD_HOST_DEVICE ZeroCopyState one_shot(std::uint32_t row_bytes, const Normalize& normalize) {
    const bool makes_offer = fused_.makes_offer;
    const bool must_wait = makes_offer && task_.in_place;
    const auto each = static_cast<std::uint32_t>(fused_.channel_rows);
    const std::uint32_t first = hops_.channel() * each;
    const std::uint32_t count = std::min(each, static_cast<std::uint32_t>(norm_.rows) - first);
    ZeroCopyState state = makes_offer ? offer() : stage_short(first * row_bytes, count * row_bytes);
    // A rank offers only aligned buffers.
    if (state != ZeroCopyState::accepted) [[unlikely]]
      return state;
    const auto input = [&](int rank) { return buffers_of(rank).input; };
    const auto has_read = [&]() ALLFOLD_INLINE {
      if (makes_offer) hops_.release(/*has_written=*/false);
    };
    const auto may_write = [&]() ALLFOLD_INLINE {
      if (must_wait) state = hops_.await_release();
      return state != ZeroCopyState::failed_in_release;
    };
    const NormRows rows{
        count, norm_.residual, ranks(), input, 1, [&](int) { return own_results(); }};
    normalize(HookedRows{rows, first, has_read, may_write});
    if (must_wait) return state;
    return makes_offer ? hops_.await_release() : ZeroCopyState::finished;
  }

  /// Two-shot with offers. `normalize` takes `HookedRows`.
  template <class Normalize>
  ALLFOLD_HOST_DEVICE ZeroCopyState two_shot(const Normalize& normalize) {
    const std::size_t first = fused_.first_row + hops_.channel() * fused_.channel_rows;
    const std::size_t count =
        first < fused_.end_row ? std::min(fused_.channel_rows, fused_.end_row - first) : 0;
    if (const ZeroCopyState state = offer(); state != ZeroCopyState::accepted) [[unlikely]]
      return state;
    const auto input = [&](int rank) { return buffers_of(rank).input; };
    const auto results = [&](int i) {
      const int rank = task_.at.peer_at(i);
      const auto extras = offered_by<NormExtras>(block_, rank, detail_part);
      return NormResults{buffers_of(rank).output, extras.residual, extras.row_scales};
    };
    const NormRows rows{count, norm_.residual, ranks(), input, ranks(), results};
    if (count != 0) normalize(HookedRows{rows, first, [] {}, [] { return true; }});
    // Keeping the lines until now would take registers that the rows need.
    if (!has_spare_registers) hops_.find_lines();
    block_.sync();
    hops_.release(/*has_written=*/true);
    return hops_.await_release();
  }

  /// The same with a `normalize` that takes `NormRows`.
  template <class Normalize>
  ALLFOLD_HOST_DEVICE ZeroCopyState two_shot_any(const Normalize& normalize) {
    return two_shot([&](const auto& work) ALLFOLD_INLINE {
      const auto& rows = work.rows;
      const std::size_t offset = work.first * norm_.row_bytes();
      normalize(NormRows{rows.count, own_results().from(norm_, work.first).residual, rows.inputs,
                         [&](int rank) { return rows.input(rank) + offset; }, rows.outputs,
                         [&](int i) { return rows.results(i).from(norm_, work.first); }});
    });
  }

 private:
  [[nodiscard]] ALLFOLD_HOST_DEVICE int ranks() const { return task_.at.ranks(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool is_two_shot() const {
    return task_.choice.algorithm == Algorithm::two_shot;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE protocol::Inboxes<T>& inboxes() { return hops_.inboxes(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE NormResults own_results() const {
    return results_of(norm_, task_.output);
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE PeerBuffers buffers_of(int rank) const {
    return offered_by<PeerBuffers>(block_, rank, buffers_part);
  }

  /// The rows, and not bytes, that this channel of `rank` normalizes, and those of one round.
  [[nodiscard]] ALLFOLD_HOST_DEVICE ByteRange rows_of(int rank) const {
    const plan::RowShares& shares = fused_.shares;
    return ByteRange{0, norm_.rows}
        .clip({is_two_shot() ? rank * shares.rank_rows : 0, shares.rank_rows})
        .clip({hops_.channel() * shares.channel_rows, shares.channel_rows});
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE ByteRange rows_of(int rank, std::size_t done) const {
    return rows_of(rank).clip({done, fused_.shares.round_rows});
  }

  /// A piece of the slot that the last hop has published, or else that the next one will.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* slot(int owner, int piece, bool is_next) {
    return task_.at.scratch.slot(owner, hops_.channel(), inboxes().epoch() + (is_next ? 1 : 0),
                                 piece);
  }
  /// A two-shot's results for the others. A float8 output fills at most half of its piece.
  [[nodiscard]] ALLFOLD_HOST_DEVICE NormResults staged_results(int owner, bool is_next) {
    std::byte* const output = slot(owner, 0, is_next);
    std::byte* const residual = slot(owner, 1, is_next);
    return {output, residual, reinterpret_cast<float*>(output + (residual - output) / 2)};
  }

  ALLFOLD_HOST_DEVICE ZeroCopyState offer() {
    const protocol::HeaderThread& own = hops_.own();
    const auto buffers = numeric::bits_as<Vector>(fused_.buffers[own.rank]);
    const auto extras = numeric::bits_as<Vector>(fused_.extras[own.rank]);
    return hops_.exchange_offers(own.part == buffers_part ? buffers : extras);
  }

  /// A hop that publishes the slot.
  ALLFOLD_HOST_DEVICE bool hop() {
    hops_.find_lines();
    block_.sync();
    hops_.send_signature(/*publish=*/true);
    return hops_.template receive_signatures</*IsLogged=*/true>();
  }

  /// The one hop of a short call without offers. It takes the epoch while its loads are under way,
  /// and leaves the slots' addresses where those of offered inputs would be.
  ALLFOLD_HOST_DEVICE ZeroCopyState stage_short(std::uint32_t offset, std::uint32_t bytes) {
    constexpr int depth = plan::row_vectors;
    const std::uint32_t first = block_.thread() * sizeof(Vector);
    const std::uint32_t stride = block_.threads() * sizeof(Vector);
    block_.await_earlier_kernels();
    Vector held[depth] = {};
    ALLFOLD_UNROLL
    for (int i = 0; i < depth; ++i) {
      if (first + i * stride < bytes)
        held[i] = block_.load_whole(task_.input + (offset + first) + i * stride);
    }
    if (!inboxes().try_open()) [[unlikely]]
      return ZeroCopyState::failed_before_offers;
    std::byte* const to = slot(task_.at.rank, 0, /*is_next=*/true) + first;
    ALLFOLD_UNROLL
    for (int i = 0; i < depth; ++i) {
      if (first + i * stride < bytes) block_.store_whole(to + i * stride, held[i]);
    }
    if (const protocol::HeaderThread& own = hops_.own(); own.has_rank && own.part == 0)
      block_.workspace().headers_in[own.rank].input = slot(own.rank, 0, /*is_next=*/true) - offset;
    if (block_.thread() == block_.threads() - 1) hops_.count();
    if (!hop()) [[unlikely]]
      return ZeroCopyState::failed_in_release;
    block_.let_next_kernel_start();
    inboxes().close();
    return ZeroCopyState::accepted;
  }

  /// Any call without offers. False on failure.
  template <class Normalize>
  ALLFOLD_HOST_DEVICE bool run_staged(const Normalize& normalize) {
    const int rank = task_.at.rank;
    block_.await_earlier_kernels();
    if (!fused_.makes_offer && block_.thread() == 0) hops_.count();
    if (!inboxes().open()) return false;
    ALLFOLD_KEEP_LOOP
    for (std::size_t done = 0; done < fused_.shares.channel_rows;
         done += fused_.shares.round_rows) {
      stage_inputs(done);
      if (!hop()) return false;
      // After an offer, the next kernel would count on two hops.
      if (!fused_.makes_offer) block_.let_next_kernel_start();
      const ByteRange own = rows_of(rank, done);
      const NormResults direct = own_results().from(norm_, own.offset);
      const auto input = [&](int from) {
        return from == rank ? task_.input + own.offset * norm_.row_bytes()
                            : slot(from, is_two_shot() ? rank : 0, /*is_next=*/false);
      };
      const auto results = [&](int i) {
        return i == 0 ? direct : staged_results(rank, /*is_next=*/true);
      };
      normalize(
          NormRows{own.bytes, direct.residual, ranks(), input, is_two_shot() ? 2 : 1, results});
      if (!is_two_shot()) continue;
      if (!hop()) return false;
      collect_results(done);
    }
    inboxes().close();
    return true;
  }

  ALLFOLD_HOST_DEVICE void stage_inputs(std::size_t done) {
    const std::size_t row_bytes = norm_.row_bytes();
    block_.copy(is_two_shot() ? ranks() - 1 : 1, fused_.shares.round_rows * row_bytes, [&](int i) {
      const int peer = is_two_shot() ? task_.at.peer_at(i + 1) : 0;
      const ByteRange rows = rows_of(peer, done);
      return protocol::ByteMove{slot(task_.at.rank, peer, /*is_next=*/true),
                                task_.input + rows.offset * row_bytes, rows.bytes * row_bytes};
    });
  }

  ALLFOLD_HOST_DEVICE void collect_results(std::size_t done) {
    const int peers = ranks() - 1;
    const int kinds = norm_.quantization == Quantization::row_scales ? 3 : 1 + norm_.has_residual;
    const std::size_t longest = std::max<std::size_t>(norm_.row_bytes(), sizeof(float));
    block_.copy(kinds * peers, fused_.shares.round_rows * longest, [&](int i) {
      const int peer = task_.at.peer_at(i % peers + 1);
      const ByteRange rows = rows_of(peer, done);
      const NormResults from = staged_results(peer, /*is_next=*/false);
      const NormResults to = own_results().from(norm_, rows.offset);
      using protocol::ByteMove;
      if (i < peers) return ByteMove{to.output, from.output, rows.bytes * norm_.output_row_bytes()};
      if (i < 2 * peers) {
        return ByteMove{to.residual, from.residual,
                        norm_.has_residual ? rows.bytes * norm_.row_bytes() : 0};
      }
      return ByteMove{reinterpret_cast<std::byte*>(to.row_scales),
                      reinterpret_cast<const std::byte*>(from.row_scales),
                      rows.bytes * sizeof(float)};
    });
  }

  T& block_;
  const NormTask& fused_;
  const GpuTask& task_;
  const FusedNorm& norm_;
  ZeroCopyHops<T> hops_;
};

}  // namespace allfold::algorithms

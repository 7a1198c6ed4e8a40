// One-shot all-reduce with RMSNorm for a few rows, in as few instructions as can be: a row is split
// among so many threads that each has only a vector or two. Those may be in several channels.
#pragma once

#include <cstdint>

#include "gpu/device/algorithms/ll.hpp"
#include "gpu/device/algorithms/row_partials.hpp"
#include "gpu/device/algorithms/zero_copy_hops.hpp"
#include "numeric/rms_norm.hpp"

namespace allfold::algorithms {

/// A thread has a vector in each of `Steps` chunks of the row, and all make the same calls. `Math`
/// has the arithmetic of gpu/device/norm_arithmetic.cuh for one type.
template <int Most, int Steps, protocol::ThreadBlock T, class Math>
class SplitRowCall {
 public:
  /// The block is at `position` among the channels that share `row`.
  ALLFOLD_HOST_DEVICE SplitRowCall(T& block, const NormTask& fused, const Math& math, int row,
                                   int position)
      : block_(block),
        fused_(fused),
        at_(fused.task.at),
        norm_(fused.norm),
        math_(math),
        partials_(block, fused, row_bytes(), row, position),
        hops_(block, fused.task, partials_.channel()),
        row_(row),
        thread_(block.thread()),
        offset_(position * Steps * fused.task.chunk + thread_ * sizeof(Vector)) {}

  /// With `ll`, the block needs the threads that `LlCollective` does.
  template <Protocol Way>
  ALLFOLD_HOST_DEVICE void run() {
    bool finished = false;
    if constexpr (Way == Protocol::ll) finished = run_packets();
    if constexpr (Way == Protocol::simple) finished = run_staged(/*after_offer=*/false);
    if constexpr (Way == Protocol::direct) finished = run_in_place();
    if (!finished) [[unlikely]]
      give_up(block_, fused_, hops_.channel());
  }

 private:
  /// Otherwise the weight takes the registers that the inputs leave.
  static constexpr bool loads_weight_early = Steps == 1 || has_spare_registers;

  struct Operands {
    Vector inputs[Steps][Most];
    Vector residual[Steps], weight[Steps];
    float scale;
  };

  template <class Visit>
  ALLFOLD_HOST_DEVICE static void for_each_step(const Visit& visit) {
    ALLFOLD_UNROLL
    for (int step = 0; step < Steps; ++step) visit(step);
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t row_bytes() const {
    return norm_.row_length * math_.element_bytes();
  }
  /// Where a vector of this thread is in the row, and in the buffers.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t offset(int step) const {
    return offset_ + step * fused_.task.chunk;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t place(int step) const {
    return row_ * row_bytes() + offset(step);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has(int step) const { return offset(step) < row_bytes(); }

  // The three protocols. They return false on failure.

  ALLFOLD_HOST_DEVICE bool run_packets() {
    static_assert(Steps == 1);
    const bool has_vector = thread_ * sizeof(Vector) < fused_.task.chunk;
    if (!has_vector) offset_ = plan::longest_row_bytes;
    block_.await_earlier_kernels();
    const Vector own = load<false>(fused_.task.input + place(0), has(0));
    Operands operands{};
    load_own<false>(operands);
    if (!open(/*counts=*/true)) [[unlikely]]
      return false;
    protocol::Inboxes<T>& inboxes = hops_.inboxes();
    inboxes.start_hop();
    const bool received = has_vector
                              ? inboxes.exchange_with_all(protocol::data_at + thread_, own,
                                                          math_.padding(), operands.inputs[0])
                              : exchange_signature(block_, at_, inboxes, at_.ranks());
    if (!inboxes.end_hop(received)) [[unlikely]]
      return false;
    block_.let_next_kernel_start();
    return finish<false>(operands);
  }

  ALLFOLD_HOST_DEVICE bool run_staged(bool after_offer) {
    block_.await_earlier_kernels();
    Vector own[Steps];
    for_each_step([&](int step) ALLFOLD_INLINE {
      own[step] = load<false>(fused_.task.input + place(step), has(step));
    });
    Operands operands;
    load_own<false>(operands);
    if (!open(/*counts=*/!after_offer)) [[unlikely]]
      return false;
    const std::uint32_t hop = hops_.inboxes().epoch() + 1;
    const auto staged = [&](int rank, int step) ALLFOLD_INLINE {
      const std::uint32_t in_slot = step * fused_.task.chunk + thread_ * sizeof(Vector);
      return at_.scratch.slot(rank, hops_.channel(), hop, 0) + in_slot;
    };
    for_each_step([&](int step)
                      ALLFOLD_INLINE { block_.store_whole(staged(at_.rank, step), own[step]); });
    hops_.find_lines();
    block_.sync();
    hops_.send_signature(/*publish=*/true);
    if (!hops_.template receive_signatures</*IsLogged=*/true>()) [[unlikely]]
      return false;
    // After an offer, the next kernel would count on two hops.
    if (!after_offer) block_.let_next_kernel_start();
    load_inputs(operands, staged);
    return finish<false>(operands);
  }

  /// A rank offers only aligned buffers.
  ALLFOLD_HOST_DEVICE bool run_in_place() {
    ZeroCopyState state =
        hops_.exchange_offers(numeric::bits_as<Vector>(fused_.buffers[hops_.own().rank]));
    if (state == ZeroCopyState::accepted) [[likely]] {
      Operands operands;
      load_inputs(operands, [&](int rank, int step) ALLFOLD_INLINE {
        return offered_by<PeerBuffers>(block_, rank, buffers_part).input + place(step);
      });
      load_own<true>(operands);
      if (finish<true>(operands)) [[likely]]
        return true;
      state = ZeroCopyState::failed_in_release;
    }
    hops_.withdraw(state, /*peers_write=*/false);
    if (state != ZeroCopyState::declined) return false;
    const bool finished = run_staged(/*after_offer=*/true);
    hops_.end_declined();
    return finished;
  }

  ALLFOLD_HOST_DEVICE bool open(bool counts) {
    if (counts && thread_ == 0) hops_.count();
    if (hops_.inboxes().try_open()) [[likely]]
      return true;
    report_refusal(block_, at_);
    return false;
  }
  ALLFOLD_OUT_OF_LINE static void report_refusal(T block, const protocol::Endpoint& at) {
    protocol::report_refused_epoch(block, at);
  }

  /// With `Offered`, it gives the inputs back while it computes.
  template <bool Offered>
  ALLFOLD_HOST_DEVICE bool finish(Operands& operands) {
    Vector values[Steps];
    for_each_step([&](int step) ALLFOLD_INLINE {
      values[step] = math_.add_residual(operands.inputs[step], operands.residual[step]);
    });
    if constexpr (!loads_weight_early) {
      for_each_step([&](int step)
                        ALLFOLD_INLINE { operands.weight[step] = load_weight<Offered>(step); });
      operands.scale = given_scale(norm_);
    }
    // This many operands leave no registers to keep the lines in.
    if (Offered && Steps > 1 && (Most > 2 || !loads_weight_early)) hops_.find_lines();
    float squares[Steps];
    for_each_step([&](int step) ALLFOLD_INLINE {
      squares[step] = math_.warp_sum(math_.squares(values[step]));
    });
    for_each_step([&](int step) ALLFOLD_INLINE {
      partials_.post(RowPartial::squares, offset(step),
                     numeric::bits_as<std::uint32_t>(squares[step]));
    });
    block_.sync();
    if (Offered) hops_.release(/*has_written=*/false);
    if (norm_.has_residual) store<Offered>(norm_.residual, values);
    const auto partial = numeric::bits_as<float>(partials_.await(RowPartial::squares));
    const float factor = numeric::norm_factor(math_.warp_sum(partial), norm_.row_length, norm_.eps);
    for_each_step([&](int step) ALLFOLD_INLINE {
      values[step] =
          math_.normalized(values[step], factor, operands.weight[step], norm_.weight_offset);
    });

    // In place, peers may still be reading the input. A float8 output is never in place.
    const bool must_wait = Offered && fused_.task.in_place;
    if (norm_.is_quantized()) {
      store_quantized<Offered>(values, operands.scale);
    } else if (!must_wait) {
      store<Offered>(fused_.task.output, values);
    }
    if (!partials_.end() || (Offered && !hops_.receive_signatures())) [[unlikely]]
      return false;
    if (must_wait) store<Offered>(fused_.task.output, values);
    hops_.inboxes().close();
    return true;
  }

  template <bool Aligned>
  ALLFOLD_HOST_DEVICE void store_quantized(const Vector (&values)[Steps], float scale) {
    if (norm_.quantization == Quantization::row_scales) {
      for_each_step([&](int step) ALLFOLD_INLINE {
        partials_.post(RowPartial::magnitude, offset(step),
                       math_.warp_max(has(step) ? math_.largest(values[step]) : 0));
      });
      block_.sync();
      scale = numeric::row_scale(math_.warp_max(partials_.await(RowPartial::magnitude)));
      if (offset_ == 0) norm_.row_scales[row_] = scale;
    }
    const float inverse_scale = numeric::reciprocal(scale);
    for_each_step([&](int step) ALLFOLD_INLINE {
      if (!has(step)) return;
      const Vector value = math_.quantized(values[step], inverse_scale);
      std::byte* const to = fused_.task.output + place(step) / math_.element_bytes();
      if (is_aligned<Aligned>()) [[likely]]
        return math_.store_quantized(to, value);
      store_misaligned(block_, to, sizeof value / math_.element_bytes(), value);
    });
  }

  /// From `address(rank, step)`, which is aligned.
  template <class Address>
  ALLFOLD_HOST_DEVICE void load_inputs(Operands& operands, const Address& address) {
    ALLFOLD_UNROLL
    for (int i = 0; i < Steps * Most; ++i) {
      const int rank = i % Most;
      const bool is_rank = rank <= Most / 2 || rank < at_.ranks();
      operands.inputs[i / Most][rank] =
          load<true>(address(rank, i / Most), is_rank && has(i / Most));
    }
  }

  // The rank's own buffers, which are aligned if `Known`, and usually if not.

  template <bool Known>
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool is_aligned() const {
    return Known || fused_.layout.is_in_registers;
  }
  template <bool Aligned>
  ALLFOLD_HOST_DEVICE Vector load(const std::byte* from, bool is_there) {
    if (!is_aligned<Aligned>() && is_there) [[unlikely]]
      return load_misaligned(block_, from);
    return is_there ? block_.load_whole(from) : math_.padding();
  }
  template <bool Aligned>
  ALLFOLD_HOST_DEVICE Vector load_weight(int step) {
    return load<Aligned>(norm_.weight + offset(step), has(step));
  }
  template <bool Aligned>
  ALLFOLD_HOST_DEVICE void load_own(Operands& operands) {
    for_each_step([&](int step) ALLFOLD_INLINE {
      operands.residual[step] =
          load<Aligned>(norm_.residual + place(step), has(step) && norm_.has_residual);
      if constexpr (loads_weight_early) operands.weight[step] = load_weight<Aligned>(step);
    });
    if constexpr (loads_weight_early) operands.scale = given_scale(norm_);
  }
  template <bool Aligned>
  ALLFOLD_HOST_DEVICE void store(std::byte* buffer, const Vector (&values)[Steps]) {
    for_each_step([&](int step) ALLFOLD_INLINE {
      if (!has(step)) return;
      if (is_aligned<Aligned>()) [[likely]]
        return block_.store_whole(buffer + place(step), values[step]);
      store_misaligned(block_, buffer + place(step), sizeof(Vector), values[step]);
    });
  }
  ALLFOLD_OUT_OF_LINE static Vector load_misaligned(T block, const std::byte* from) {
    return block.load(from, sizeof(Vector));
  }
  ALLFOLD_OUT_OF_LINE static void store_misaligned(T block, std::byte* to, std::uint32_t bytes,
                                                   Vector value) {
    block.store(to, bytes, value);
  }

  T& block_;
  const NormTask& fused_;
  const protocol::Endpoint& at_;
  const FusedNorm& norm_;
  const Math& math_;
  RowPartials<T> partials_;
  ZeroCopyHops<T> hops_;
  int row_;
  std::uint32_t thread_;
  /// Of its first vector. A thread that has none is beyond every row.
  std::uint32_t offset_;
};

}  // namespace allfold::algorithms

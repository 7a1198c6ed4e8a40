// One-shot all-reduce with RMSNorm for a few rows. One multiprocessor would take microseconds over
// a row, so several channels may share each, with a thread for each vector. A warp has a *segment*
// of the row, and the warps swap their partial results.
#pragma once

#include <cstdint>

#include "gpu/device/algorithms/ll.hpp"
#include "gpu/device/algorithms/norm_task.hpp"
#include "gpu/device/algorithms/zero_copy_hops.hpp"
#include "numeric/rms_norm.hpp"

namespace allfold::algorithms {

/// All threads make the same calls. `Math` has the steps of gpu/device/norm_arithmetic.cuh for one
/// type.
template <int Most, protocol::ThreadBlock T, class Math>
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
        hops_(block, fused.task, row * fused.row_channels + position),
        row_(row),
        thread_(block.thread()),
        offset_(position * fused.task.chunk + thread_ * sizeof(Vector)),
        place_(row * row_bytes() + offset_) {}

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
  static constexpr std::uint32_t warp_bytes = T::warp_lanes * sizeof(Vector);
  /// Which of a row's two exchanges.
  enum Exchange : std::uint8_t { squares, magnitudes };

  /// What a thread has of the row besides the inputs.
  struct OwnVectors {
    Vector residual, weight;
    float scale;
  };

  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t row_bytes() const {
    return norm_.row_length * math_.element_bytes();
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t lane() const { return thread_ % T::warp_lanes; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_vector() const {
    return thread_ * sizeof(Vector) < fused_.task.chunk;
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_data() const {
    return has_vector() && offset_ < row_bytes();
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool is_rank(int rank) const {
    return rank <= Most / 2 || rank < at_.ranks();
  }

  // The three protocols. They return false on failure.

  ALLFOLD_HOST_DEVICE bool run_packets() {
    block_.await_earlier_kernels();
    const Vector own = load<false>(fused_.task.input + place_, has_data());
    const OwnVectors vectors = load_own<false>();
    if (!open(/*counts=*/true)) [[unlikely]]
      return false;
    protocol::Inboxes<T>& inboxes = hops_.inboxes();
    inboxes.start_hop();
    Vector inputs[Most] = {};
    const bool received = has_vector() ? inboxes.exchange_with_all(protocol::data_at + thread_, own,
                                                                   math_.padding(), inputs)
                                       : exchange_signature(block_, at_, inboxes, at_.ranks());
    if (!inboxes.end_hop(received)) [[unlikely]]
      return false;
    block_.let_next_kernel_start();
    return finish<false>(inputs, vectors);
  }

  ALLFOLD_HOST_DEVICE bool run_staged(bool after_offer) {
    block_.await_earlier_kernels();
    const Vector own = load<false>(fused_.task.input + place_, has_data());
    const OwnVectors vectors = load_own<false>();
    if (!open(/*counts=*/!after_offer)) [[unlikely]]
      return false;
    const std::uint32_t hop = hops_.inboxes().epoch() + 1;
    const auto staged = [&](int rank) {
      return at_.scratch.slot(rank, hops_.channel(), hop, 0) + thread_ * sizeof(Vector);
    };
    block_.store_whole(staged(at_.rank), own);
    hops_.find_lines();
    block_.sync();
    hops_.send_signature(/*publish=*/true);
    if (!hops_.receive_signatures()) [[unlikely]]
      return false;
    // After an offer, the next kernel would count on two hops.
    if (!after_offer) block_.let_next_kernel_start();
    Vector inputs[Most];
    ALLFOLD_UNROLL
    for (int rank = 0; rank < Most; ++rank) inputs[rank] = load<true>(staged(rank), is_rank(rank));
    return finish<false>(inputs, vectors);
  }

  /// A rank offers only aligned buffers.
  ALLFOLD_HOST_DEVICE bool run_in_place() {
    ZeroCopyState state =
        hops_.exchange_offers(numeric::bits_as<Vector>(fused_.buffers[hops_.own().rank]));
    if (state == ZeroCopyState::accepted) [[likely]] {
      Vector inputs[Most];
      ALLFOLD_UNROLL
      for (int rank = 0; rank < Most; ++rank) {
        const std::byte* const input = offered_by<PeerBuffers>(block_, rank, buffers_part).input;
        inputs[rank] = load<true>(input + place_, is_rank(rank) && has_data());
      }
      if (finish<true>(inputs, load_own<true>())) [[likely]]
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
  ALLFOLD_HOST_DEVICE bool finish(const Vector (&inputs)[Most], const OwnVectors& own) {
    Vector value = math_.add_residual(inputs, own.residual);
    post_partial(squares, numeric::bits_as<std::uint32_t>(math_.warp_sum(math_.squares(value))));
    if (Offered) hops_.release(/*has_written=*/false);
    if (norm_.has_residual) store<Offered>(norm_.residual + place_, value);
    bool has_all = true;
    const auto partial = numeric::bits_as<float>(await_partial(squares, has_all));
    const float factor = numeric::norm_factor(math_.warp_sum(partial), norm_.row_length, norm_.eps);
    value = math_.normalized(value, factor, own.weight, norm_.weight_offset);

    // In place, peers may still be reading the input. A float8 output is never in place.
    const bool must_wait = Offered && fused_.task.in_place;
    if (norm_.is_quantized()) {
      store_quantized<Offered>(value, own.scale, has_all);
    } else if (!must_wait) {
      store<Offered>(fused_.task.output + place_, value);
    }
    if (is_split()) {
      if (!block_.sync_all(has_all)) [[unlikely]]
        return false;
      if (thread_ < T::warp_lanes) {
        for (const Exchange exchange : {squares, magnitudes})
          block_.write(partial_at(hops_.channel(), exchange, thread_), 0);
      }
    }
    if (Offered && !hops_.receive_signatures()) [[unlikely]]
      return false;
    if (must_wait) store<Offered>(fused_.task.output + place_, value);
    hops_.inboxes().close();
    return true;
  }

  template <bool Aligned>
  ALLFOLD_HOST_DEVICE void store_quantized(Vector value, float scale, bool& has_all) {
    if (norm_.quantization == Quantization::row_scales) {
      post_partial(magnitudes, math_.warp_max(has_data() ? math_.largest(value) : 0));
      scale = numeric::row_scale(math_.warp_max(await_partial(magnitudes, has_all)));
      if (offset_ == 0) norm_.row_scales[row_] = scale;
    }
    value = math_.quantized(value, numeric::reciprocal(scale));
    std::byte* const to = fused_.task.output + place_ / math_.element_bytes();
    if (!has_data()) return;
    if (is_aligned<Aligned>()) [[likely]]
      return math_.store_quantized(to, value);
    store_misaligned(block_, to, sizeof value / math_.element_bytes(), value);
  }

  // A row's partial results. Between channels, each travels in a word with a flag, which its reader
  // clears for the next call.

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool is_split() const { return fused_.row_channels > 1; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint64_t& partial_at(int channel, Exchange exchange,
                                                              std::uint32_t segment) const {
    return fused_.partials[(channel * 2 + exchange) * plan::most_row_segments + segment];
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t& in_block(Exchange exchange,
                                                            std::uint32_t segment) const {
    return block_.row_partials()[exchange * plan::most_row_segments + segment];
  }

  /// Gives the warp's `bits` to the row's channels. It ends with a barrier.
  ALLFOLD_HOST_DEVICE void post_partial(Exchange exchange, std::uint32_t bits) {
    const std::uint32_t segment = offset_ / warp_bytes;
    const int position = static_cast<int>(lane());
    if (has_vector() && segment * warp_bytes < row_bytes() && position < fused_.row_channels) {
      if (is_split()) {
        block_.write(partial_at(row_ * fused_.row_channels + position, exchange, segment),
                     std::uint64_t{1} << 32U | bits);
      } else {
        in_block(exchange, segment) = bits;
      }
    }
    block_.sync();
  }

  /// Lane i gets the bits of segment i, or else 0. It clears `has_all` if it gives up.
  ALLFOLD_HOST_DEVICE std::uint32_t await_partial(Exchange exchange, bool& has_all) {
    if (lane() * warp_bytes >= row_bytes()) return 0;
    if (!is_split()) return in_block(exchange, lane());
    const std::uint64_t& own = partial_at(hops_.channel(), exchange, lane());
    std::uint64_t word = 0;
    if (!protocol::wait_briefly<T>([&] { return (word = block_.read(own)) != 0; })) [[unlikely]]
      has_all &= (word = await_word(block_, at_, own)) != 0;
    return static_cast<std::uint32_t>(word);
  }
  ALLFOLD_OUT_OF_LINE static std::uint64_t await_word(T block, const protocol::Endpoint& at,
                                                      const std::uint64_t& word) {
    std::uint64_t value = 0;
    protocol::wait_for(block, at, at.rank, [&] { return (value = block.read(word)) != 0; });
    return value;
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
  ALLFOLD_HOST_DEVICE OwnVectors load_own() {
    return {load<Aligned>(norm_.residual + place_, has_data() && norm_.has_residual),
            load<Aligned>(norm_.weight + offset_, has_data()), given_scale(norm_)};
  }
  template <bool Aligned>
  ALLFOLD_HOST_DEVICE void store(std::byte* to, Vector value) {
    if (!has_data()) return;
    if (is_aligned<Aligned>()) [[likely]]
      return block_.store_whole(to, value);
    store_misaligned(block_, to, sizeof value, value);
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
  ZeroCopyHops<T> hops_;
  int row_;
  std::uint32_t thread_;
  /// Where this thread's vector is in the row, and in the buffers.
  std::uint32_t offset_, place_;
};

}  // namespace allfold::algorithms

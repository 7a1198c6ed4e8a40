// A channel's inboxes. In each hop every rank sends every other a header and perhaps data, as
// packets. The header is in the same place for every protocol, so ranks that disagree about the
// call still see each other.
//
// Every hop is a barrier, whatever the collective, so two inboxes and two slots are enough: a rank
// that has received hop e + 1 knows that all have finished with hop e.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/epoch.hpp"
#include "gpu/device/protocol/packets.hpp"

namespace allfold::protocol {

template <ThreadBlock T>
class Inboxes {
 public:
  ALLFOLD_HOST_DEVICE Inboxes(T& block, const Endpoint& at, int channel, std::uint32_t epoch = 0)
      : block_(block), at_(at), channel_(channel), epoch_(epoch) {}

  [[nodiscard]] ALLFOLD_HOST_DEVICE int channel() const { return channel_; }
  /// The hop that was last started.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t epoch() const { return epoch_; }

  // All threads make these calls together. Those that return false have given up.
  ALLFOLD_HOST_DEVICE bool open() { return take_epoch(block_, at_, cell(), epoch_); }
  /// May come before `await_earlier_kernels` if each of them has taken its epochs, and can no
  /// longer fail.
  ALLFOLD_HOST_DEVICE bool try_open() { return try_take_epoch(block_, cell(), epoch_); }
  /// These two stand in for `open`, before and after that wait (epoch.hpp).
  ALLFOLD_HOST_DEVICE bool predict(std::uint32_t hops) {
    return predict_epoch(block_, cell(), hops, epoch_);
  }
  ALLFOLD_HOST_DEVICE bool confirm() { return confirm_epoch(block_, cell(), epoch_); }
  ALLFOLD_HOST_DEVICE void close() {
    return_epoch(block_, cell(), epoch_);
    if constexpr (T::logs_waits) {
      if (channel_ == 0 && block_.thread() == block_.threads() - 1) block_.write(*at_.key, epoch_);
    }
  }
  ALLFOLD_HOST_DEVICE void start_hop() { epoch_ = next_epoch<T>(epoch_); }
  /// For a hop that has carried nothing but an offer.
  ALLFOLD_HOST_DEVICE void undo_hop() { epoch_ = (epoch_ - 1) & T::epoch_mask; }
  ALLFOLD_HOST_DEVICE bool end_hop(bool received) {
    if (!block_.sync_all(received)) return false;
    end_hop();
    return true;
  }
  /// After a barrier that has shown that every thread has received.
  ALLFOLD_HOST_DEVICE void end_hop() {
    if (is_near_wrap()) [[unlikely]]
      overwrite_old_packets();
  }
  /// Unless it is, that has nothing to do.
  [[nodiscard]] ALLFOLD_HOST_DEVICE bool is_near_wrap() const {
    return (epoch_ & T::epoch_mask / 2) < 2;
  }

  ALLFOLD_HOST_DEVICE void send(int peer, std::uint32_t vector, Vector data) {
    send_packets(block_, place(peer, at_.rank, vector), epoch_, data);
  }

  /// Sends `own` to every peer, and gives each rank's, and then `padding` up to `Most`. It leaves
  /// naming the late peers to the threads that wait for their headers.
  template <int Most>
  ALLFOLD_HOST_DEVICE bool exchange_with_all(std::uint32_t vector, Vector own, Vector padding,
                                             Vector (&all)[Most]) {
    const auto is_rank = [&](int rank) { return rank <= Most / 2 || rank < at_.ranks(); };
    const std::uint32_t high = at_.scratch.inbox_vectors();
    Vector* const to = at_.scratch.inbox(0, channel_, epoch_, at_.rank) + vector;
    Vector* const from = at_.scratch.inbox(at_.rank, channel_, epoch_, 0) + vector;
    ALLFOLD_UNROLL
    for (int rank = 0; rank < Most; ++rank) {
      Vector* const low = to + std::size_t{at_.scratch.region_lines()} * rank;
      if (is_rank(rank) && rank != at_.rank) send_packets(block_, {low[0], low[high]}, epoch_, own);
    }
    return wait_for(block_, at_, at_.rank, [&] {
      // With no branch between them, the loads are in flight together. So it reads its own too.
      bool complete = true;
      ALLFOLD_UNROLL
      for (int rank = 0; rank < Most; ++rank) {
        Vector* const low = from + at_.scratch.inbox_lines() * (is_rank(rank) ? rank : 0);
        Vector data;
        const bool has_come = look_for_packets(block_, {low[0], low[high]}, epoch_, data);
        const bool is_absent = !is_rank(rank);
        complete &= has_come | (rank == at_.rank) | is_absent;
        all[rank] = rank == at_.rank ? own : is_rank(rank) ? data : padding;
      }
      return complete;
    });
  }

  /// Makes what was sent in this hop look older than any hop that the peer can be in. After a
  /// predicted offer, that may be two hops back.
  ALLFOLD_HOST_DEVICE void retract(int peer, std::uint32_t vector) {
    send_packets(block_, place(peer, at_.rank, vector), (epoch_ - 4) & T::epoch_mask, {});
    block_.fence(at_.system_scope);
  }

  // A warp makes these two calls together (packets.hpp).
  ALLFOLD_HOST_DEVICE void send_ll128(int peer, std::uint32_t position, Vector data) {
    protocol::send_ll128(block_, ll128_place(peer, at_.rank, position), epoch_, data);
  }
  ALLFOLD_HOST_DEVICE bool look_ll128(int peer, std::uint32_t position, Vector& data) {
    return look_for_ll128(block_, ll128_place(at_.rank, peer, position), epoch_, data);
  }

  /// Never waits.
  ALLFOLD_HOST_DEVICE bool look(int peer, std::uint32_t vector, Vector& data) {
    return look_for_packets(block_, place(at_.rank, peer, vector), epoch_, data);
  }

  /// Vector 0 is a signature, which must be `expected()`. That is checked at once, since threads
  /// that wait for the rest of a different call would never finish.
  template <bool LogsWait = true, class Expected>
  ALLFOLD_HOST_DEVICE bool receive(int peer, std::uint32_t vector, const Expected& expected,
                                   Vector& data) {
    const PacketPlace from = place(at_.rank, peer, vector);
    const auto has_come = [&] { return look_for_packets(block_, from, epoch_, data); };
    const auto agrees = [&] {
      return vector != 0 || numeric::bits_as<Signature>(data) == expected();
    };
    if constexpr (LogsWait) {
      const bool is_prompt = wait_briefly<T, true>(has_come);
      if (is_prompt && agrees()) [[likely]]
        return true;
      const bool is_logged = vector == 0 && channel_ == 0 && !at_.time_sliced;
      if (!wait_longer(block_, at_, peer, is_logged, has_come)) return false;
    } else if (!wait_for(block_, at_, peer, has_come)) {
      return false;
    }
    if (agrees()) [[likely]]
      return true;
    disagree(block_, at_, peer, expected(), numeric::bits_as<Signature>(data));
    return false;
  }

 private:
  [[nodiscard]] ALLFOLD_HOST_DEVICE EpochCell& cell() const {
    return at_.scratch.epoch_cell(at_.rank, channel_);
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE PacketPlace place(int owner, int sender,
                                                      std::uint32_t vector) const {
    Vector* inbox = at_.scratch.inbox(owner, channel_, epoch_, sender);
    return {inbox[vector], inbox[at_.scratch.inbox_vectors() + vector]};
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE Vector& ll128_place(int owner, int sender,
                                                        std::uint32_t position) const {
    return at_.scratch.inbox(owner, channel_, epoch_,
                             sender)[2 * at_.scratch.inbox_vectors() + position];
  }

  /// A packet that no later hop was long enough to replace would look fresh once the epoch has
  /// wrapped. So twice in each wrap, every packet is given the epoch that has just ended.
  ALLFOLD_HOST_DEVICE void overwrite_old_packets() {
    Vector* lines = at_.scratch.inbox(at_.rank, channel_, epoch_, 0);
    const std::uint32_t count = at_.ranks() * at_.scratch.inbox_lines();
    ALLFOLD_KEEP_LOOP
    for (std::uint32_t line = block_.thread(); line < count; line += block_.threads()) {
      block_.post(lines[line], Vector{0, epoch_, 0, epoch_});
    }
    block_.fence(at_.system_scope);
    block_.sync();
  }

  T& block_;
  const Endpoint& at_;
  int channel_;
  std::uint32_t epoch_;
};

}  // namespace allfold::protocol

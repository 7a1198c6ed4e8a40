// One block's share of a collective, as a series of hops (inbox.hpp). A hop's data goes as LL
// packets, as LL128 lines, or is staged in the sender's slot for its peers to read (simple).
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/protocol/epoch.hpp"
#include "gpu/device/protocol/inbox.hpp"
#include "gpu/device/protocol/mailbox.hpp"

namespace allfold::protocol {

// Processes that share a GPU without MPS are time-sliced, so a kernel that waits for another's
// wastes its whole slice. There, a kernel ends after each hop, and the stream waits at the rank's
// gate. The gate only saves time: the kernel behind it still checks that every peer has come.

/// One thread closes this rank's gate, or opens all of them if it is the last to reach `epoch`.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void arrive_at_gate(T& block, const Endpoint& at, std::uint32_t epoch) {
  Mailbox& own = at.mailbox();
  begin_block_wait(block, at, 0);
  block.write(own.gate, 0);
  write_call(block, own.parked, at);
  block.write(own.arrived, epoch);
  // Of two ranks that arrive at once, at least one sees the other.
  block.fence(true);
  for (int rank = 0; rank < at.ranks(); ++rank) {
    if (!has_reached<T>(block.read(at.mailboxes[rank].arrived), epoch)) return;
  }
  for (int rank = 0; rank < at.ranks(); ++rank) block.write(at.mailboxes[rank].gate, 1);
}

template <ThreadBlock T>
ALLFOLD_OUT_OF_LINE void log_wait_at_gate(T block, const Endpoint& at, int channel) {
  log_block_wait(block, at, channel);
}

/// Every thread makes the same calls.
template <ThreadBlock T>
class GpuChannel {
 public:
  /// With `packet_bytes`, each hop carries that much to every peer as LL packets or `ll128` lines.
  ALLFOLD_HOST_DEVICE GpuChannel(T& block, const Endpoint& at, int index,
                                 std::uint32_t packet_bytes, bool ll128)
      : block_(block),
        at_(at),
        inboxes_(block, at, index),
        packet_bytes_(packet_bytes),
        ll128_(ll128) {}

  [[nodiscard]] ALLFOLD_HOST_DEVICE int index() const { return inboxes_.channel(); }
  /// The hop that was last started.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::uint32_t epoch() const { return inboxes_.epoch(); }

  /// `header(peer)` goes to `peer` in every hop. False if the communicator has failed.
  template <class MakeHeader>
  ALLFOLD_HOST_DEVICE bool open(const MakeHeader& header) {
    for (int peer = block_.thread(); peer < at_.ranks(); peer += block_.threads()) {
      work().headers_out[peer] = work().headers_in[peer] = header(peer);
      work().pieces[peer].bytes = 0;
    }
    return inboxes_.open();
  }

  ALLFOLD_HOST_DEVICE void close() { inboxes_.close(); }

  /// Readies the bytes of `piece(peer)`, at most `longest`, for each peer's `piece_from`.
  template <class PieceFor>
  ALLFOLD_HOST_DEVICE void offer_pieces(std::size_t longest, const PieceFor& piece) {
    if (packet_bytes_ != 0) return address_packets(piece);
    block_.copy(at_.ranks() - 1, longest, [&](int i) {
      const int peer = at_.peer_at(i + 1);
      ByteMove move = piece(peer);
      move.to = staging(at_.rank, peer);
      return move;
    });
  }

  /// Readies the same bytes for every peer's `whole_from`.
  ALLFOLD_HOST_DEVICE void offer_whole(const std::byte* data, std::size_t bytes) {
    const ByteMove move{outbox(), data, bytes};
    if (packet_bytes_ != 0) return address_packets([&](int) { return move; });
    if (move.to != data) block_.copy(1, bytes, [&](int) { return move; });
  }

  /// A result that is written here costs `offer_whole` no copy.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* outbox() const {
    return packet_bytes_ != 0 ? unpacked(at_.rank) : staging(at_.rank, 0);
  }

  /// A piece of the slot that the next hop publishes, and of the one that the last hop did.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* staging(int owner, int piece) const {
    return at_.scratch.slot(owner, index(), inboxes_.epoch() + 1, piece);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const std::byte* staged(int owner, int piece) const {
    return at_.scratch.slot(owner, index(), inboxes_.epoch(), piece);
  }

  /// Starts a hop. With `publish`, peers that receive it see all that this block has written.
  ALLFOLD_HOST_DEVICE void send(bool publish) {
    inboxes_.start_hop();
    block_.sync();
    for_each_vector([&](int peer, std::uint32_t vector) {
      if (publish) block_.fence(at_.system_scope);
      inboxes_.send(peer, vector, outgoing(peer, vector));
      return true;
    });
    if (ll128_) send_ll128();
    if (at_.time_sliced && index() == 0 && block_.thread() == 0)
      arrive_at_gate(block_, at_, inboxes_.epoch());
  }

  /// Ends the hop, once every peer has sent `expected(peer)` as its signature. False on failure.
  /// With `confirm`, none has retracted it by the time that the last has come.
  template <class Expected>
  ALLFOLD_HOST_DEVICE bool receive(const Expected& expected, bool confirm) {
    bool received = true;
    do {
      received = for_each_vector([&](int peer, std::uint32_t vector) {
        Vector data;
        if (!inboxes_.receive(
                peer, vector, [&] { return expected(peer); }, data))
          return false;
        keep(peer, vector, data);
        if (packet_bytes_ == 0) block_.acquire(at_.system_scope);
        return true;
      });
      if (!confirm) break;
      confirm = false;
    } while ((received = block_.sync_all(received)));
    // The barrier keeps a thread that has given up from leaving its warp one short.
    if (ll128_) received = block_.sync_all(received) && receive_ll128();
    if (!inboxes_.end_hop(received)) return false;
    if (at_.time_sliced) [[unlikely]]
      log_wait_at_gate(block_, at_, index());
    return true;
  }

  /// After a failure, keeps late peers from ending the hop. That hop gave them access to this
  /// rank's buffers.
  ALLFOLD_HOST_DEVICE void retract() {
    for (int distance = block_.thread() + 1; distance < at_.ranks(); distance += block_.threads())
      inboxes_.retract(at_.peer_at(distance), 0);
  }

  // What the last hop brought. It lasts until the next `send`.
  [[nodiscard]] ALLFOLD_HOST_DEVICE const Header& header_from(int rank) const {
    return work().headers_in[rank];
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const std::byte* piece_from(int peer) const {
    return packet_bytes_ != 0 ? unpacked(peer) : staged(peer, at_.rank);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const std::byte* whole_from(int rank) const {
    return packet_bytes_ != 0 ? unpacked(rank) : staged(rank, 0);
  }

 private:
  [[nodiscard]] ALLFOLD_HOST_DEVICE Workspace& work() const { return block_.workspace(); }

  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* unpacked(int rank) const {
    return reinterpret_cast<std::byte*>(work().unpacked) + rank * packet_bytes_;
  }

  template <class PieceFor>
  ALLFOLD_HOST_DEVICE void address_packets(const PieceFor& piece) {
    for (int peer = block_.thread(); peer < at_.ranks(); peer += block_.threads()) {
      work().pieces[peer] = piece(peer);
    }
  }

  /// Shares a hop's vectors among the threads, until `visit` returns false. Every peer's signature
  /// comes before all else, so that no thread waits for data while it holds up that check.
  template <class Visit>
  ALLFOLD_HOST_DEVICE bool for_each_vector(const Visit& visit) const {
    const std::uint32_t peers = at_.ranks() - 1;
    const std::uint32_t others = header_vectors - 1 + (ll128_ ? 0 : packet_bytes_ / 16);
    for (std::uint32_t item = block_.thread(); item < peers * (others + 1);
         item += block_.threads()) {
      const std::uint32_t distance = item < peers ? item : (item - peers) / others;
      std::uint32_t vector = item < peers ? 0 : item - peers - distance * others + 1;
      if (vector >= header_vectors) vector += data_at - header_vectors;
      if (!visit(at_.peer_at(distance + 1), vector)) return false;
    }
    return true;
  }

  /// The same for the positions of LL128 lines, which a warp visits together.
  template <class Visit>
  ALLFOLD_HOST_DEVICE bool for_each_position(const Visit& visit) const {
    const std::uint32_t each = positions_for(packet_bytes_, T::warp_lanes);
    for (std::uint32_t item = block_.thread(); item < (at_.ranks() - 1) * each;
         item += block_.threads()) {
      const std::uint32_t position = item % each;
      const std::uint32_t vector = vector_held_at(position);
      const bool is_data = !holds_epoch(position) && vector < packet_bytes_ / sizeof(Vector);
      if (!visit(at_.peer_at(item / each + 1), position, is_data, data_at + vector)) return false;
    }
    return true;
  }

  ALLFOLD_HOST_DEVICE void send_ll128() {
    for_each_position([&](int peer, std::uint32_t position, bool is_data, std::uint32_t vector) {
      inboxes_.send_ll128(peer, position, is_data ? outgoing(peer, vector) : Vector{});
      return true;
    });
  }

  ALLFOLD_HOST_DEVICE bool receive_ll128() {
    return for_each_position(
        [&](int peer, std::uint32_t position, bool is_data, std::uint32_t vector) {
          Vector data;
          if (!wait_for<true>(block_, at_, peer,
                              [&] { return inboxes_.look_ll128(peer, position, data); }))
            return false;
          if (is_data) keep(peer, vector, data);
          return true;
        });
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE Vector outgoing(int peer, std::uint32_t vector) const {
    if (vector < header_vectors) return vector_of(work().headers_out[peer], vector);
    const ByteMove& piece = work().pieces[peer];
    const std::size_t offset = (vector - data_at) * sizeof(Vector);
    return offset < piece.bytes ? block_.load(piece.from + offset, piece.bytes - offset) : Vector{};
  }

  ALLFOLD_HOST_DEVICE void keep(int peer, std::uint32_t vector, Vector data) {
    if (vector < header_vectors) {
      vector_of(work().headers_in[peer], vector) = data;
    } else {
      reinterpret_cast<Vector*>(unpacked(peer))[vector - data_at] = data;
    }
  }

  ALLFOLD_HOST_DEVICE static Vector& vector_of(Header& header, std::uint32_t vector) {
    return reinterpret_cast<Vector*>(&header)[vector];
  }

  T& block_;
  const Endpoint& at_;
  Inboxes<T> inboxes_;
  std::uint32_t packet_bytes_;
  bool ll128_;
};

}  // namespace allfold::protocol

// One team's share of a collective, as a series of hops (inbox.hpp). A hop's data goes as packets
// (LL), as wide packets (LL128), or is staged in the sender's slot for its peers to read (simple).
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/protocol/gate.hpp"
#include "gpu/device/protocol/inbox.hpp"

namespace allfold::protocol {

/// Every lane makes the same calls.
template <Team T>
class Channel {
 public:
  /// With `packet_bytes`, each hop carries that much to every peer as packets, which may be `wide`.
  ALLFOLD_HOST_DEVICE Channel(T& team, const Endpoint& at, int index, std::uint32_t packet_bytes,
                              bool wide)
      : team_(team), at_(at), inboxes_(team, at, index), packet_bytes_(packet_bytes), wide_(wide) {}

  [[nodiscard]] ALLFOLD_HOST_DEVICE int index() const { return inboxes_.channel(); }

  /// `header(peer)` goes to `peer` in every hop. False if the communicator has failed.
  template <class MakeHeader>
  ALLFOLD_HOST_DEVICE bool open(const MakeHeader& header) {
    for (int peer = team_.lane(); peer < at_.ranks(); peer += team_.lanes()) {
      work().told[peer] = work().heard[peer] = header(peer);
      work().parcels[peer].bytes = 0;
    }
    return inboxes_.open();
  }

  ALLFOLD_HOST_DEVICE void close() { inboxes_.close(); }

  /// Readies the bytes of `parcel(peer)`, at most `longest`, for each peer's `piece_from`.
  template <class Parcel>
  ALLFOLD_HOST_DEVICE void offer_pieces(std::size_t longest, const Parcel& parcel) {
    if (packet_bytes_ != 0) return address_packets(parcel);
    team_.copy(at_.ranks() - 1, longest, [&](int i) {
      const int peer = at_.peer_at(i + 1);
      Move move = parcel(peer);
      move.to = staging(at_.rank, peer);
      return move;
    });
  }

  /// Readies the same bytes for every peer's `whole_from`.
  ALLFOLD_HOST_DEVICE void offer_whole(const std::byte* data, std::size_t bytes) {
    const Move move{outbox(), data, bytes};
    if (packet_bytes_ != 0) return address_packets([&](int) { return move; });
    if (move.to != data) team_.copy(1, bytes, [&](int) { return move; });
  }

  /// A result that is written here costs `offer_whole` no copy.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* outbox() const {
    return packet_bytes_ != 0 ? landing(at_.rank) : staging(at_.rank, 0);
  }

  /// A piece of the slot that the next hop publishes, and of the one that the last hop did.
  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* staging(int owner, int piece) const {
    return at_.scratch.slot(owner, index(), inboxes_.epoch() + 1, piece);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const std::byte* staged(int owner, int piece) const {
    return at_.scratch.slot(owner, index(), inboxes_.epoch(), piece);
  }

  /// Starts a hop. With `publish`, peers that receive it see all that this team has written.
  ALLFOLD_HOST_DEVICE void send(bool publish) {
    inboxes_.start_hop();
    team_.sync();
    for_each_vector([&](int peer, std::uint32_t vector) {
      if (publish) team_.fence(at_.far);
      inboxes_.send(peer, vector, outgoing(peer, vector));
      return true;
    });
    if (wide_) send_wide();
    if (at_.time_sliced && index() == 0 && team_.lane() == 0)
      arrive_at_gate(team_, at_, inboxes_.epoch());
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
        if (packet_bytes_ == 0) team_.acquire(at_.far);
        return true;
      });
      if (!confirm) break;
      confirm = false;
    } while ((received = team_.sync_all(received)));
    // The barrier keeps a lane that has given up from leaving its warp one short.
    if (wide_) received = team_.sync_all(received) && receive_wide();
    return inboxes_.end_hop(received);
  }

  /// After a failure, keeps late peers from ending the hop. It promised them this rank's buffers.
  ALLFOLD_HOST_DEVICE void retract() {
    for (int distance = team_.lane() + 1; distance < at_.ranks(); distance += team_.lanes())
      inboxes_.retract(at_.peer_at(distance), 0);
  }

  // What the last hop brought. It lasts until the next `send`.
  [[nodiscard]] ALLFOLD_HOST_DEVICE const Header& header_from(int rank) const {
    return work().heard[rank];
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const std::byte* piece_from(int peer) const {
    return packet_bytes_ != 0 ? landing(peer) : staged(peer, at_.rank);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const std::byte* whole_from(int rank) const {
    return packet_bytes_ != 0 ? landing(rank) : staged(rank, 0);
  }

 private:
  [[nodiscard]] ALLFOLD_HOST_DEVICE Workspace& work() const { return team_.workspace(); }

  [[nodiscard]] ALLFOLD_HOST_DEVICE std::byte* landing(int rank) const {
    return reinterpret_cast<std::byte*>(work().landing) + rank * packet_bytes_;
  }

  template <class Parcel>
  ALLFOLD_HOST_DEVICE void address_packets(const Parcel& parcel) {
    for (int peer = team_.lane(); peer < at_.ranks(); peer += team_.lanes()) {
      work().parcels[peer] = parcel(peer);
    }
  }

  /// Shares a hop's vectors among the lanes, until `visit` returns false. Every peer's signature
  /// comes before all else, so that no lane waits for data while it holds up that check.
  template <class Visit>
  ALLFOLD_HOST_DEVICE bool for_each_vector(const Visit& visit) const {
    const std::uint32_t peers = at_.ranks() - 1;
    const std::uint32_t others = header_vectors - 1 + (wide_ ? 0 : packet_bytes_ / 16);
    for (std::uint32_t item = team_.lane(); item < peers * (others + 1); item += team_.lanes()) {
      const std::uint32_t distance = item < peers ? item : (item - peers) / others;
      std::uint32_t vector = item < peers ? 0 : item - peers - distance * others + 1;
      if (vector >= header_vectors) vector += data_at - header_vectors;
      if (!visit(at_.peer_at(distance + 1), vector)) return false;
    }
    return true;
  }

  /// The same for the positions of wide packets, which a warp visits together.
  template <class Visit>
  ALLFOLD_HOST_DEVICE bool for_each_position(const Visit& visit) const {
    const std::uint32_t each = positions_for(packet_bytes_, T::warp_lanes);
    for (std::uint32_t item = team_.lane(); item < (at_.ranks() - 1) * each;
         item += team_.lanes()) {
      const std::uint32_t position = item % each;
      const std::uint32_t vector = vector_held_at(position);
      const bool is_data = !holds_epoch(position) && vector < packet_bytes_ / sizeof(Vector);
      if (!visit(at_.peer_at(item / each + 1), position, is_data, data_at + vector)) return false;
    }
    return true;
  }

  ALLFOLD_HOST_DEVICE void send_wide() {
    for_each_position([&](int peer, std::uint32_t position, bool is_data, std::uint32_t vector) {
      inboxes_.send_wide(peer, position, is_data ? outgoing(peer, vector) : Vector{});
      return true;
    });
  }

  ALLFOLD_HOST_DEVICE bool receive_wide() {
    return for_each_position(
        [&](int peer, std::uint32_t position, bool is_data, std::uint32_t vector) {
          Vector data;
          if (!wait_for<true>(team_, at_, peer,
                              [&] { return inboxes_.look_wide(peer, position, data); }))
            return false;
          if (is_data) keep(peer, vector, data);
          return true;
        });
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE Vector outgoing(int peer, std::uint32_t vector) const {
    if (vector < header_vectors) return vector_of(work().told[peer], vector);
    const Move& parcel = work().parcels[peer];
    const std::size_t offset = (vector - data_at) * sizeof(Vector);
    return offset < parcel.bytes ? team_.load(parcel.from + offset, parcel.bytes - offset)
                                 : Vector{};
  }

  ALLFOLD_HOST_DEVICE void keep(int peer, std::uint32_t vector, Vector data) {
    if (vector < header_vectors) {
      vector_of(work().heard[peer], vector) = data;
    } else {
      reinterpret_cast<Vector*>(landing(peer))[vector - data_at] = data;
    }
  }

  ALLFOLD_HOST_DEVICE static Vector& vector_of(Header& header, std::uint32_t vector) {
    return reinterpret_cast<Vector*>(&header)[vector];
  }

  T& team_;
  const Endpoint& at_;
  Inboxes<T> inboxes_;
  std::uint32_t packet_bytes_;
  bool wide_;
};

}  // namespace allfold::protocol

// Hops that carry only a header. One warp runs each of their instructions in turn, at about 3 ns
// each. So the addresses are worked out ahead, and all but the usual case is out of line.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/inbox.hpp"

namespace allfold::protocol {

/// A thread serves one vector of one rank's header.
struct HeaderThread {
  template <ThreadBlock T>
  ALLFOLD_HOST_DEVICE HeaderThread(T& block, const Endpoint& at) {
    const std::uint32_t thread = block.thread();
    const int distance = static_cast<int>(thread / header_vectors);
    part = thread % header_vectors;
    has_rank = distance < at.ranks();
    has_peer = has_rank && distance > 0;
    rank = has_rank ? at.peer_at(distance) : at.rank;
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool has_signature() const { return has_peer && part == 0; }

  std::uint32_t part;
  int rank;
  bool has_rank, has_peer;
};

/// Ends a hop of signatures in any case. After a long wait it looks again, since a signature that
/// came early may have been retracted.
template <bool IsLogged, ThreadBlock T>
ALLFOLD_OUT_OF_LINE bool await_signatures(T block, const Endpoint& at, int channel,
                                          std::uint32_t epoch) {
  Inboxes<T> inboxes(block, at, channel, epoch);
  const HeaderThread own(block, at);
  if (IsLogged) begin_block_wait(block, at, channel);
  for (;;) {
    bool is_prompt = true;
    bool received = true;
    if (own.has_signature()) {
      Vector theirs;
      is_prompt = wait_briefly<T, IsLogged>([&] { return inboxes.look(own.rank, 0, theirs); });
      received = inboxes.template receive</*LogsWait=*/false>(
          own.rank, 0, [&] { return at.signature; }, theirs);
      block.acquire(at.system_scope);
    }
    if (block.sync_all(received && is_prompt)) break;
    if (!block.sync_all(received)) return false;
    if (IsLogged) log_block_wait(block, at, channel);
  }
  inboxes.end_hop();
  return true;
}

/// The block needs `header_vectors` threads for each rank, which all make the same calls.
template <ThreadBlock T>
class ShortHops {
 public:
  ALLFOLD_HOST_DEVICE ShortHops(T& block, const Endpoint& at, int channel)
      : block_(block), at_(at), inboxes_(block, at, channel), own_(block, at) {}

  [[nodiscard]] ALLFOLD_HOST_DEVICE Inboxes<T>& inboxes() { return inboxes_; }
  [[nodiscard]] ALLFOLD_HOST_DEVICE int channel() const { return inboxes_.channel(); }
  [[nodiscard]] ALLFOLD_HOST_DEVICE const HeaderThread& own() const { return own_; }

  /// Once the epoch is known, this finds the thread's lines for the next hop.
  ALLFOLD_HOST_DEVICE void find_lines() {
    const std::uint32_t next = inboxes_.epoch() + 1;
    to_ = at_.scratch.inbox(own_.rank, inboxes_.channel(), next, at_.rank) + own_.part;
    from_ = at_.scratch.inbox(at_.rank, inboxes_.channel(), next, own_.rank) + own_.part;
    const int apart = at_.ranks() * static_cast<int>(at_.scratch.inbox_lines());
    to_other_ = next % 2 == 0 ? apart : -apart;
  }
  ALLFOLD_HOST_DEVICE void await_earlier_kernels() { block_.await_earlier_kernels(to_, from_); }
  /// Finds them for the hop after this one, which uses the other inboxes.
  ALLFOLD_HOST_DEVICE void swap_lines() {
    to_ += to_other_;
    from_ += to_other_;
    to_other_ = -to_other_;
  }

  // One thread's accesses, in the hop that was last started, to its part of the header at `vector`.
  ALLFOLD_HOST_DEVICE void send(std::uint32_t vector, Vector data) {
    send_packets(block_, place(to_ + vector), inboxes_.epoch(), data);
  }
  ALLFOLD_HOST_DEVICE bool look(std::uint32_t vector, Vector& data) {
    return look_for_packets(block_, place(from_ + vector), inboxes_.epoch(), data);
  }
  /// Whether some of the peer's signature has come.
  ALLFOLD_HOST_DEVICE bool has_signature_begun() {
    return block_.peek(*(from_ - own_.part)).y == inboxes_.epoch();
  }

  /// Starts a hop, after a barrier. With `publish`, peers see all that the block has written.
  ALLFOLD_HOST_DEVICE void send_signature(bool publish) {
    inboxes_.start_hop();
    if (!own_.has_signature()) return;
    if (publish) block_.release(at_.system_scope);
    send(0, numeric::bits_as<Vector>(at_.signature));
  }

  /// Ends it, with a barrier. False on failure.
  template <bool IsLogged = false>
  ALLFOLD_HOST_DEVICE bool receive_signatures() {
    bool is_usual = !inboxes_.is_near_wrap();
    if (own_.has_signature()) {
      Vector theirs;
      is_usual &= wait_briefly<T, IsLogged>([&] { return look(0, theirs); });
      is_usual &= is_own_signature(theirs);
      block_.acquire(at_.system_scope);
    }
    swap_lines();
    if (block_.sync_all(is_usual)) [[likely]]
      return true;
    return await_signatures<IsLogged>(block_, at_, inboxes_.channel(), inboxes_.epoch());
  }

  [[nodiscard]] ALLFOLD_HOST_DEVICE bool is_own_signature(Vector theirs) const {
    const auto signature = numeric::bits_as<Signature>(theirs);
    return ((signature.word ^ at_.signature.word) | (signature.count ^ at_.signature.count)) == 0;
  }

 private:
  [[nodiscard]] ALLFOLD_HOST_DEVICE PacketPlace place(Vector* low) const {
    return {low[0], low[at_.scratch.inbox_vectors()]};
  }

  T& block_;
  const Endpoint& at_;
  Inboxes<T> inboxes_;
  HeaderThread own_;
  Vector* to_ = nullptr;
  Vector* from_ = nullptr;
  int to_other_ = 0;
};

}  // namespace allfold::protocol

// A queue carries chunks from one rank to another through two buffers in the receiver's memory.
// A label tells the receiver that a buffer is full; a credit tells the sender that it is free.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/device/protocol/epoch.hpp"
#include "gpu/device/protocol/packets.hpp"

namespace allfold::protocol {

/// Every thread makes the same calls. Each returns false if the communicator has failed.
template <ThreadBlock T>
class PeerQueue {
 public:
  ALLFOLD_HOST_DEVICE PeerQueue(T& block, const Endpoint& at, int peer, int index)
      : block_(block), at_(at), peer_(peer), index_(index) {}

  ALLFOLD_HOST_DEVICE bool push(const std::byte* data, std::size_t bytes) {
    std::uint32_t last = 0;
    if (!take_epoch(block_, at_, own().sent, last)) return false;
    const std::uint32_t epoch = next_epoch<T>(last);
    if (!first_thread_acquires([&] {
          return wait_and_log(block_, at_, peer_, index_ == 0,
                              [&] { return has_reached<T>(block_.read(own().credit), epoch - 2); });
        })) {
      return false;
    }
    move_then_release({at_.scratch.queue_buffer(peer_, at_.rank, index_, epoch), data, bytes}, [&] {
      send_packets(block_, label(theirs(), epoch), epoch, numeric::bits_as<Vector>(at_.signature));
    });
    return_epoch(block_, own().sent, epoch);
    return true;
  }

  /// `expected` is the signature of the send that matches this receive.
  ALLFOLD_HOST_DEVICE bool pop(std::byte* data, std::size_t bytes, const Signature& expected) {
    std::uint32_t last = 0;
    if (!take_epoch(block_, at_, own().received, last)) return false;
    const std::uint32_t epoch = next_epoch<T>(last);
    if (!first_thread_acquires([&] { return receive_label(epoch, expected); })) return false;
    move_then_release({data, at_.scratch.queue_buffer(at_.rank, peer_, index_, epoch), bytes},
                      [&] { block_.write(theirs().credit, epoch); });
    return_epoch(block_, own().received, epoch);
    return true;
  }

 private:
  [[nodiscard]] ALLFOLD_HOST_DEVICE QueueControl& own() const {
    return at_.scratch.queue_control(at_.rank, peer_, index_);
  }
  [[nodiscard]] ALLFOLD_HOST_DEVICE QueueControl& theirs() const {
    return at_.scratch.queue_control(peer_, at_.rank, index_);
  }
  ALLFOLD_HOST_DEVICE static PacketPlace label(QueueControl& control, std::uint32_t epoch) {
    return {control.labels[epoch % 2][0], control.labels[epoch % 2][1]};
  }

  ALLFOLD_HOST_DEVICE bool receive_label(std::uint32_t epoch, const Signature& expected) {
    Vector data;
    if (!receive_packets(block_, at_, peer_, label(own(), epoch), epoch, index_ == 0, data))
      return false;
    const auto sent = numeric::bits_as<Signature>(data);
    if (sent != expected) disagree(block_, at_, peer_, at_.signature, sent);
    return sent == expected;
  }

  template <class Wait>
  ALLFOLD_HOST_DEVICE bool first_thread_acquires(const Wait& wait) {
    bool ready = true;
    if (block_.thread() == 0) {
      ready = wait();
      block_.acquire(at_.system_scope);
    }
    return block_.sync_all(ready);
  }

  template <class Announce>
  ALLFOLD_HOST_DEVICE void move_then_release(const ByteMove& move, const Announce& announce) {
    block_.copy(1, move.bytes, [&](int) { return move; });
    block_.sync();
    if (block_.thread() == 0) {
      block_.fence(at_.system_scope);
      announce();
    }
  }

  T& block_;
  const Endpoint& at_;
  int peer_;
  int index_;
};

}  // namespace allfold::protocol

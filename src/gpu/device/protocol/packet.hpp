// A packet is 4 bytes of data and an epoch in one 8-byte store, so it announces itself and needs
// no fence. A vector travels as two lines of two packets.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/wait.hpp"

namespace allfold::protocol {

/// The two lines may lie apart, so that neighbouring threads write neighbouring lines.
struct PacketPlace {
  Vector& low;
  Vector& high;
};

template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void send_packets(T& block, PacketPlace place, std::uint32_t epoch,
                                      Vector data) {
  block.post(place.low, Vector{data.x, epoch, data.y, epoch});
  block.post(place.high, Vector{data.z, epoch, data.w, epoch});
}

/// Whether they have come. It never waits.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool look_for_packets(T& block, PacketPlace place, std::uint32_t epoch,
                                          Vector& data) {
  const Vector low = block.peek(place.low);
  const Vector high = block.peek(place.high);
  data = {low.x, low.z, high.x, high.z};
  return ((low.y ^ epoch) | (low.w ^ epoch) | (high.y ^ epoch) | (high.w ^ epoch)) == 0;
}

/// False if it gave up.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool receive_packets(T& block, const Endpoint& at, int peer, PacketPlace place,
                                         std::uint32_t epoch, Vector& data) {
  return wait_for(block, at, peer, [&] { return look_for_packets(block, place, epoch, data); });
}

}  // namespace allfold::protocol

// The two formats in which data carries its own flag, so that it needs no fence: LL and LL128.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/block.hpp"
#include "gpu/device/protocol/wait_log.hpp"

namespace allfold::protocol {

// An LL packet is 4 bytes of data and an epoch in one 8-byte store. A vector travels as two lines
// of two packets.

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
                                         std::uint32_t epoch, bool is_logged, Vector& data) {
  return wait_and_log(block, at, peer, is_logged,
                      [&] { return look_for_packets(block, place, epoch, data); });
}

// An LL128 line is a cache line: seven vectors and an epoch, which eight neighbouring lanes write
// in one instruction and read in one. Where the hardware never tears such an access (within a GPU,
// and over NVLink), the epoch vouches for the whole line, so the data grows by 1/7 where LL doubles
// it.

using plan::ll128_lanes;

// A run of LL128 lines has a position for each thread.
constexpr bool holds_epoch(std::uint32_t position) {
  return position % ll128_lanes == ll128_lanes - 1;
}
/// Which vector of the data, if not an epoch.
constexpr std::uint32_t vector_held_at(std::uint32_t position) {
  return position - position / ll128_lanes;
}
/// Whole warps, so that no lane of one stays out of an instruction.
constexpr std::uint32_t positions_for(std::uint32_t bytes, std::uint32_t warp_lanes) {
  const std::uint32_t warp_bytes = warp_lanes / ll128_lanes * plan::ll128_data_bytes;
  return (bytes + warp_bytes - 1) / warp_bytes * warp_lanes;
}

// A warp's lanes call these together, on consecutive positions.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void send_ll128(T& block, Vector& place, std::uint32_t epoch, Vector data) {
  if (holds_epoch(block.thread())) data.w = epoch;
  block.post_together(place, data);
}

/// `data` is good only if every lane gets true. It never waits.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE bool look_for_ll128(T& block, const Vector& place, std::uint32_t epoch,
                                        Vector& data) {
  data = block.peek_together(place);
  return !holds_epoch(block.thread()) | (data.w == epoch);
}

}  // namespace allfold::protocol

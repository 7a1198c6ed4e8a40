// An LL128 line is a cache line: seven vectors and an epoch, which eight neighbouring lanes
// write in one instruction and read in one. Where the hardware never tears such an access (within a
// GPU, and over NVLink), it announces itself as a packet does, in 8/7 of its bytes and not twice.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/block.hpp"

namespace allfold::protocol {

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

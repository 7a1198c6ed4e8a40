// A wide packet (LL128) is a cache line: seven vectors and an epoch, which eight neighbouring lanes
// write in one instruction and read in one. Where the hardware never tears such an access (within a
// GPU, and over NVLink), it announces itself as a packet does, in 8/7 of its bytes and not twice.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/team.hpp"

namespace allfold::protocol {

inline constexpr std::uint32_t wide_lanes = 8;
inline constexpr std::uint32_t wide_packet_bytes = wide_lanes * sizeof(Vector);
inline constexpr std::uint32_t wide_data_bytes = wide_packet_bytes - sizeof(Vector);

// A run of wide packets has a position for each lane.
constexpr bool holds_epoch(std::uint32_t position) {
  return position % wide_lanes == wide_lanes - 1;
}
/// Which vector of the data, if not an epoch.
constexpr std::uint32_t vector_held_at(std::uint32_t position) {
  return position - position / wide_lanes;
}
/// Whole warps, so that no lane of one stays out of an instruction.
constexpr std::uint32_t positions_for(std::uint32_t bytes, std::uint32_t warp_lanes) {
  const std::uint32_t warp_bytes = warp_lanes / wide_lanes * wide_data_bytes;
  return (bytes + warp_bytes - 1) / warp_bytes * warp_lanes;
}

// A warp's lanes call these together, on consecutive positions.
template <Team T>
ALLFOLD_HOST_DEVICE void send_wide(T& team, Vector& place, std::uint32_t epoch, Vector data) {
  if (holds_epoch(team.lane())) data.w = epoch;
  team.post_together(place, data);
}

/// `data` is good only if every lane gets true. It never waits.
template <Team T>
ALLFOLD_HOST_DEVICE bool look_for_wide(T& team, const Vector& place, std::uint32_t epoch,
                                       Vector& data) {
  data = team.peek_together(place);
  return !holds_epoch(team.lane()) | (data.w == epoch);
}

}  // namespace allfold::protocol

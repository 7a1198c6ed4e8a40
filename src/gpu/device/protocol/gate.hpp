// Processes that share a GPU without MPS take turns, so a kernel that waits for another's wastes
// its whole turn. There, a kernel ends after each hop, and the stream waits at the rank's gate.
// The gate only saves time: the kernel behind it still checks that every peer has come.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/epoch.hpp"
#include "gpu/device/protocol/mailbox.hpp"

namespace allfold::protocol {

/// One lane closes this rank's gate, or opens all of them if it is the last to reach `epoch`.
template <Team T>
ALLFOLD_HOST_DEVICE void arrive_at_gate(T& team, const Endpoint& at, std::uint32_t epoch) {
  Mailbox& own = at.mailbox();
  team.write(own.gate, 0);
  write_call(team, own.parked, at);
  team.write(own.arrived, epoch);
  // Of two ranks that arrive at once, at least one sees the other.
  team.fence(true);
  for (int rank = 0; rank < at.ranks(); ++rank) {
    if (!has_reached<T>(team.read(at.mailboxes[rank].arrived), epoch)) return;
  }
  for (int rank = 0; rank < at.ranks(); ++rank) team.write(at.mailboxes[rank].gate, 1);
}

}  // namespace allfold::protocol

// Processes that share a GPU without MPS are time-sliced, so a kernel that waits for another's
// wastes its whole slice. There, a kernel ends after each hop, and the stream waits at the rank's
// gate. The gate only saves time: the kernel behind it still checks that every peer has come.
#pragma once

#include <cstdint>

#include "gpu/device/protocol/epoch.hpp"
#include "gpu/device/protocol/mailbox.hpp"

namespace allfold::protocol {

/// One thread closes this rank's gate, or opens all of them if it is the last to reach `epoch`.
template <ThreadBlock T>
ALLFOLD_HOST_DEVICE void arrive_at_gate(T& block, const Endpoint& at, std::uint32_t epoch) {
  Mailbox& own = at.mailbox();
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

}  // namespace allfold::protocol

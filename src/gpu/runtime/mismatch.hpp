// Puts into words what two ranks' kernels disagree on.
#pragma once

#include <cstdint>

#include "allfold/error.hpp"
#include "gpu/device/protocol/mailbox.hpp"

namespace allfold::gpu {

/// `rank` is in a call with the signature `ours` and `serial`, and `peer` has `sent` another, with
/// its own serial number mixed in. All of it numbers ranks as the communicator does.
Error mismatch_between(std::uint64_t call, int rank, const Signature& ours, protocol::Serial serial,
                       int peer, const Signature& sent);

}  // namespace allfold::gpu

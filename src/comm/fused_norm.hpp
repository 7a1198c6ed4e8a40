// The arguments of an all-reduce with RMSNorm.
#pragma once

#include "allfold/rms_norm.hpp"
#include "comm/arguments.hpp"
#include "core/backend.hpp"
#include "core/fused_norm.hpp"

namespace allfold::comm {

struct CallBuilder;

/// For a builder that has the buffers. It refuses all that can be told without asking the device
/// whose memory an address is. `parts` may be null.
void submit_fused_norm(CallBuilder& builder, const RmsNorm& norm, const Parts* parts);

/// Asks that, for the buffers other than the input and the output.
void check_norm_memory(Backend& backend, const FusedNorm& norm, const Stream& stream);

}  // namespace allfold::comm

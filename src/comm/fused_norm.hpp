// The argument checks of an all-reduce with RMSNorm.
#pragma once

#include "allfold/rms_norm.hpp"
#include "comm/arguments.hpp"
#include "core/backend.hpp"
#include "core/fused_norm.hpp"

namespace allfold::comm {

/// Refuses all that can be told without asking the device whose memory an address is.
FusedNorm check_fused_norm(const ArgumentChecks& check, const Argument& send, const Argument& recv,
                           const RmsNorm& norm);

/// Asks that, for the buffers other than the input and the output.
void check_norm_memory(Backend& backend, const FusedNorm& norm, const Stream& stream);

}  // namespace allfold::comm

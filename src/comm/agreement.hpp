// The options and settings that all ranks of a communicator must have alike.
#pragma once

#include "allfold/options.hpp"
#include "bootstrap/bootstrap.hpp"
#include "core/settings.hpp"

namespace allfold::comm {

/// Collective. Takes `settings.thresholds` from `tuning`, and throws MismatchError unless all ranks
/// then have the same configuration. The ranks of a `split` or `shrink` take rank 0's thresholds.
void agree_on_configuration(bootstrap::Bootstrap& bootstrap, const Options& options,
                            const Tuning& tuning, bool has_parent, Settings& settings);

}  // namespace allfold::comm

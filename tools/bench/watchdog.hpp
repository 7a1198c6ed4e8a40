// Peers have no timeout of their own, so the benchmark keeps one for them.
#pragma once

namespace allfold::bench {

/// Ends the process, and blames `activity`, unless it is called again within about `seconds`.
/// Allfold's own timeout, which says more, comes first. `activity` must be a literal.
void expect_progress(const char* activity, int seconds);

}  // namespace allfold::bench

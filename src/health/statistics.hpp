// A communicator's statistics, from what its ranks have posted on the board.
#pragma once

#include <span>

#include "allfold/statistics.hpp"
#include "health/board.hpp"

namespace allfold::health {

/// Adds `delays` to the ranks' `Lateness`, and on one host those in their logs. It does nothing
/// while another rank is at it.
void tally_delays(const Board& board, std::span<const Delay> delays = {});

/// It only reads, and includes what is still in the logs.
Statistics read_statistics(const Board& board);

}  // namespace allfold::health

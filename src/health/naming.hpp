// What people call a communicator and its ranks.
#pragma once

#include <string>

#include "health/board.hpp"

namespace allfold::health {

/// The name that `rank` has given the communicator, or else the first that any rank has.
std::string group_name(const Board& board, int rank);

/// Adds the group's name to the message, and where to find each rank at fault.
Error with_names(const Board& board, int rank, const Error& error);
/// The same addition by itself.
std::string names_in_brackets(const Board& board, int rank, std::span<const int> ranks);

}  // namespace allfold::health

// A rank that finds a NaN or an infinity in its input posts that, and stays out of the reduction.
// Once every other rank has scanned its own input, it fails the communicator, and names all that
// found one.
#pragma once

#include <functional>
#include <optional>

#include "core/non_finite.hpp"
#include "health/board.hpp"
#include "util/clock.hpp"

namespace allfold::health {

/// For a rank that has scanned this many reductions, and found `element` in the latest.
void post_scan(FiniteCheckCell& cell, std::uint64_t scans, std::uint64_t call,
               const Signature& signature, NonFiniteElement element);

/// The earliest scan in which any rank has found one, or 0.
std::uint64_t first_failed_scan(const Board& board);

/// For a rank that has found one. Nothing while a rank that it `awaits` has yet to scan.
std::optional<Error> non_finite_error(const Board& board, const std::function<bool(int)>& awaits);

}  // namespace allfold::health

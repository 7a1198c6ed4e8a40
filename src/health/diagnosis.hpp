// Works out from the board why a call is blocked, and puts that into words.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "allfold/error.hpp"
#include "allfold/status.hpp"
#include "health/board.hpp"
#include "util/clock.hpp"

namespace allfold::health {

Error mismatch_error(std::uint64_t call, int rank_a, const Signature& a, int rank_b,
                     const Signature& b);

/// "call 3, barrier(): ", or nothing for no call.
std::string heading(const PostedCall& call);

/// `call` is the one that needed them, if there is one.
Error death_error(const Board& board, const std::vector<int>& dead, const PostedCall& call);
Error departure_error(const Board& board, const std::vector<int>& gone, const PostedCall& call);

/// For a call that needs a rank whose communicator has failed because of `cause`.
Error inherited_error(const Error& cause, const PostedCall& call);

/// Blames the ranks at the far end of the chain of waits, not those that are held up as well.
Error timeout_error(const Board& board, const PostedWait& wait, Seconds timeout);

/// Prints what `timeout_error` would say, for `rank`'s wait that has no timeout.
void warn_of_late_ranks(const Board& board, int rank, const PostedWait& wait, Seconds delay);

/// The first collective, up to `call`, for which another rank's history has a different one.
std::optional<Error> find_mismatch(const Board& board, int rank, std::uint64_t call);

/// Whether `find_mismatch` could find one for any rank.
bool any_histories_differ(const Board& board);

/// Whether `find_deadlock` could find one for any rank.
bool any_is_stuck(const Board& board, std::int64_t now);

/// A cycle of standstills through `rank`, such as two ranks that both receive first.
std::optional<Error> find_deadlock(const Board& board, int rank, std::int64_t now);

/// Whether its rank has inspected it lately. A stopped rank leaves its last one behind.
bool is_current(const PostedWait& wait, std::int64_t now,
                std::chrono::nanoseconds period = inspection_period);

/// Nothing unless `memory` holds a board. `find_pid` answers as `lock_holder` does.
std::optional<JobStatus> read_job(
    std::span<std::byte> memory,
    const std::function<std::optional<int>(int rank, int posted_pid)>& find_pid);

}  // namespace allfold::health

#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

#include "allfold/status.hpp"

namespace allfold::health {

/// Nothing unless `memory` holds a board. `find_pid` answers as `find_lock_holder` does.
std::optional<JobStatus> read_job(
    std::span<std::byte> memory,
    const std::function<std::optional<int>(int rank, int posted_pid)>& find_pid);

}  // namespace allfold::health

// The CPU back end as the API sees it.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "allfold/options.hpp"
#include "bootstrap/bootstrap.hpp"
#include "core/backend.hpp"
#include "core/completion.hpp"
#include "core/settings.hpp"
#include "core/stager.hpp"
#include "health/monitor.hpp"

namespace allfold::cpu {

/// Memory that the ranks of other processes can read in place.
void* allocate(std::size_t bytes);
/// What a forked child writes to that allocation will stay in the child.
void copy_on_fork(void* memory);
/// False if `memory` is not from `allocate`.
bool deallocate(void* memory);

/// The GPU that owns an address, if the CPU cannot read it.
using FindGpu = std::optional<int> (*)(const void* address);

std::unique_ptr<Stager> make_stager(FindGpu find_gpu);

/// Collective. `options` is filled in; `monitor` outlives the result.
std::unique_ptr<Backend> make_backend(bootstrap::Bootstrap& bootstrap, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      FindGpu find_gpu);

/// Runs a group's calls, on back ends from `make_backend`, side by side. If it throws, it has
/// failed every communicator whose calls it cut short.
void run_group(std::span<const Submission> calls);
/// A quicker way to run a few calls of one rank, which not every group can take.
inline constexpr std::size_t most_started_together = 4;
bool can_run_few(Backend& backend, std::span<const Call* const> calls);
void run_few(Backend& backend, std::span<const Call* const> calls);
/// As `run_group`, in the background.
std::shared_ptr<Completion> start_group(std::span<const Submission> calls);

}  // namespace allfold::cpu

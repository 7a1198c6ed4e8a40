// Communicators that span hosts, as the API sees them.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "bootstrap/guest.hpp"
#include "bootstrap/venue.hpp"
#include "core/backend.hpp"
#include "core/completion.hpp"
#include "core/stager.hpp"
#include "health/election.hpp"
#include "health/shrink.hpp"

namespace allfold::multihost {

/// Collective. `monitor` is a replica, and outlives the result.
std::unique_ptr<Backend> make_backend(bootstrap::Guest& guest, health::Monitor& monitor,
                                      const Options& options, const Settings& settings,
                                      std::unique_ptr<Stager> stager);

// These take back ends from `make_backend`.

/// As the CPU's. `run_group` also advances the calls of ranks on GPUs, and only it may.
void run_group(std::span<const Submission> calls);
std::shared_ptr<Completion> start_group(std::span<const Submission> calls);
/// Throws UsageError if no call can be made on the stream now.
void check_stream(Backend& backend, Stream stream);

/// As `health::split` and `health::shrink`.
void split(Backend& parent, std::uint64_t call, int color, int key,
           const std::function<void()>& watch, const bootstrap::SetUp& set_up);
void shrink(Backend& parent, const health::ShrinkRequest& request);

}  // namespace allfold::multihost

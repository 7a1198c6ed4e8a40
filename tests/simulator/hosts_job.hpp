// Runs the GPU's kernel for calls across hosts on the simulated machine, with a model proxy.
#pragma once

#include <string>

#include "simulator/job.hpp"

namespace allfold::simulator {

struct HostsSetting {
  /// For each rank, a letter that names its host.
  std::string layout = "ab";
  /// Chooses the schedule, each rank's speed and blocks, the limits and the queues' length.
  std::uint64_t seed = 0;
  Algorithm forced = Algorithm::automatic;
  /// A rank then pauses at some or all of a call's waits.
  bool time_sliced = false;
  /// How many in a hundred of a rank's calls let its host read their inputs in place, if they can.
  unsigned zero_copy = 0;
  /// Whether the odd ranks have network memory on their GPUs.
  bool network_on_gpu = false;
  /// A rank's calls are all in one kernel, as in a long group. They must be collectives.
  bool one_kernel = false;
  /// The turn at which `aborting_rank` is told to give up. The others follow once stuck.
  std::optional<std::uint64_t> abort_at{};
  int aborting_rank = 0;
  /// How many times as slow rank 0 is.
  int slowness = 1;
  Defect defect = Defect::none;
};

struct HostsOutcome {
  /// The first call after which some rank's memory was not as expected.
  std::optional<std::size_t> wrong_call;
  /// Whether a call that counts as finished has a wrong output, or another one that is not all
  /// ones.
  bool misleads = false;
  bool is_stuck = false;
  bool has_bad_request = false;
  std::uint64_t turns = 0;

  // How often each of these happened, so that a test can see that it reaches them.
  int pauses = 0;
  int zero_copy_calls = 0;
  int calls_short_of_blocks = 0;
  int calls_of_several_rounds = 0;
  int transfers_on_gpu = 0;
  int full_queues = 0;
  int wraps = 0;

  [[nodiscard]] bool is_right() const {
    return !wrong_call && !misleads && !is_stuck && !has_bad_request;
  }
};

/// Every rank makes its calls back to back, at its own pace.
HostsOutcome run_across_hosts(const HostsSetting& setting,
                              const std::vector<testing::Scenario>& scenarios);

}  // namespace allfold::simulator

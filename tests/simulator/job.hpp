// Runs the GPU's protocols and algorithms for a whole communicator on the simulated machine.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "allfold/options.hpp"
#include "core/tuning.hpp"
#include "gpu/device/protocol/mailbox.hpp"
#include "simulator/scenario.hpp"

namespace allfold::simulator {

enum class Defect : std::uint8_t {
  none,
  removed_barrier,
  weakened_release,
  weakened_proxy_release,
  early_reuse,
  torn_line
};

struct Setting {
  int ranks = 2;
  Choice forced{};
  bool time_sliced = false;
  Defect defect = Defect::none;
  /// Chooses the schedule, each rank's speed and blocks, the scratch sizes and the first epoch.
  std::uint64_t seed = 0;
  /// A rank that never makes its calls.
  std::optional<int> absent{};
  /// Relaxed mode on GPUs with multicast. A rank's memory leaves the view when its calls are done.
  bool multicast = false;
  Thresholds thresholds{};
  /// How many in a hundred of a rank's calls come with an offer, where one is possible.
  unsigned offers = 0;
  /// Whether the calls count as captured, which makes shorter ones worth an offer.
  bool is_captured = false;
  /// A rank's calls are all in one kernel, as in a long group. They must be collectives.
  bool one_kernel = false;
  /// The turn at which rank 0 is told to give up, as by an abort. The others follow once stuck.
  std::optional<std::uint64_t> abort_at{};
  /// A rank that numbers its calls one higher than the others do.
  std::optional<int> out_of_step{};
};

struct Outcome {
  /// What each call ran with.
  std::vector<Choice> choices;
  /// How often a channel's offer was accepted, and declined.
  int accepted = 0;
  int declined = 0;
  /// How many fused calls came with one.
  int fused_offers = 0;
  /// The first call after which some rank's memory was not as expected.
  std::optional<std::size_t> wrong_call;
  /// Whether any rank's memory changed outside its output.
  bool overran = false;
  /// For each rank, how many of its collectives are counted as finished.
  std::vector<std::uint64_t> finished;
  /// Whether one of those has a wrong output, or a later one an output that is not all ones.
  bool misleads = false;
  /// The first disagreement that a kernel reported.
  std::optional<protocol::StallReport> mismatch;
  /// If all progress stopped, the ranks that kernels said they were waiting for.
  std::optional<std::vector<int>> stuck_on;

  [[nodiscard]] bool is_right() const { return !wrong_call && !mismatch && !stuck_on && !misleads; }
};

/// Every rank makes its calls back to back, at its own pace.
Outcome run_job(const Setting& setting, const std::vector<testing::Scenario>& scenarios);

}  // namespace allfold::simulator

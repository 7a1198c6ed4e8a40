// The kernel for calls across hosts, and its protocol with the proxy.
#include <gtest/gtest.h>

#include "simulator/hosts_job.hpp"

namespace allfold::simulator {
namespace {

constexpr std::array layouts{"ab", "aabb", "aab", "abab", "abc", "aaab", "aabcc"};

struct RandomCalls {
  RandomCalls(const HostsSetting& setting, std::size_t calls) {
    testing::Random random(setting.seed);
    while (recipes.size() < calls) {
      const testing::Recipe recipe =
          testing::random_recipe(static_cast<int>(setting.layout.size()), 200, random);
      if (setting.one_kernel && recipe.kind == CallKind::send) continue;
      recipes.push_back(recipe);
      scenarios.push_back(make_scenario(recipe, random));
    }
  }

  std::vector<testing::Recipe> recipes;
  std::vector<testing::Scenario> scenarios;
};

/// Runs random calls in each layout, and returns how often each of `events` happened in all.
std::vector<int> expect_right_everywhere(HostsSetting setting, std::uint64_t first_seed,
                                         const std::vector<int HostsOutcome::*>& events) {
  std::vector<int> totals(events.size());
  for (setting.seed = first_seed; setting.seed < first_seed + 2 * layouts.size(); ++setting.seed) {
    setting.layout = layouts[setting.seed % layouts.size()];
    setting.forced = setting.seed % 2 == 0 ? Algorithm::one_shot : Algorithm::two_shot;
    const RandomCalls calls(setting, 16);
    const HostsOutcome outcome = run_across_hosts(setting, calls.scenarios);
    EXPECT_TRUE(outcome.is_right())
        << setting.layout << ", seed " << setting.seed << (outcome.is_stuck ? ", stuck" : "")
        << (outcome.has_bad_request ? ", a bad request: " : ": ")
        << describe(calls.recipes[outcome.wrong_call.value_or(0)]);
    for (std::size_t i = 0; i < events.size(); ++i) totals[i] += outcome.*events[i];
  }
  return totals;
}

void expect_right_and_reaches(const HostsSetting& setting, std::uint64_t first_seed,
                              const std::vector<int HostsOutcome::*>& events) {
  for (const int total : expect_right_everywhere(setting, first_seed, events)) EXPECT_GE(total, 10);
}

TEST(Schedules, GiveTheRightBytesWithAnyBlocksAndFullQueues) {
  expect_right_and_reaches(
      {}, 0,
      {&HostsOutcome::calls_short_of_blocks, &HostsOutcome::calls_of_several_rounds,
       &HostsOutcome::full_queues, &HostsOutcome::wraps});
}

TEST(Schedules, PauseInTimeSlicedProcesses) {
  expect_right_and_reaches({.time_sliced = true}, 100, {&HostsOutcome::pauses});
}

TEST(Schedules, ShareAKernel) {
  expect_right_and_reaches({.zero_copy = 50, .one_kernel = true}, 200,
                           {&HostsOutcome::calls_short_of_blocks});
}

TEST(Schedules, ReadInputsInPlaceAndUseNetworkMemoryOnTheGpu) {
  expect_right_and_reaches({.zero_copy = 70, .network_on_gpu = true}, 300,
                           {&HostsOutcome::zero_copy_calls, &HostsOutcome::transfers_on_gpu});
}

/// One rank gives up at a random turn. Each output on each rank is then right or all ones.
void expect_no_abort_misleads(HostsSetting setting, const std::vector<testing::Scenario>& calls,
                              int& cut_short) {
  const HostsOutcome whole = run_across_hosts(setting, calls);
  ASSERT_TRUE(whole.is_right()) << setting.layout << ", seed " << setting.seed;
  testing::Random random(setting.seed);
  for (int attempt = 0; attempt < 3; ++attempt) {
    setting.abort_at = random() % whole.turns;
    const HostsOutcome outcome = run_across_hosts(setting, calls);
    EXPECT_FALSE(outcome.misleads || outcome.has_bad_request)
        << setting.layout << ", seed " << setting.seed << ", turn " << *setting.abort_at;
    cut_short += outcome.wrong_call ? 1 : 0;
  }
}

TEST(Schedules, MisleadNoRankAfterAnAbort) {
  int cut_short = 0;
  for (std::uint64_t seed = 0; seed < 21; ++seed) {
    const HostsSetting setting{.layout = layouts[seed % layouts.size()],
                               .seed = seed,
                               .time_sliced = seed % 3 == 1,
                               .zero_copy = seed % 3 == 1 ? 0U : 70U,
                               .one_kernel = seed % 3 == 2,
                               .aborting_rank = static_cast<int>(seed % 2)};
    expect_no_abort_misleads(setting, RandomCalls(setting, 5).scenarios, cut_short);
  }
  EXPECT_GE(cut_short, 30);
}

std::vector<testing::Scenario> sums_in_place(int ranks, int calls, std::uint64_t seed) {
  testing::Random random(seed);
  std::vector<testing::Scenario> scenarios(calls);
  for (testing::Scenario& scenario : scenarios) {
    scenario = testing::make_scenario(
        {.ranks = ranks, .count = 24, .type = DataType::int32, .in_place = true}, random);
  }
  return scenarios;
}

/// The rank that gives up fills an input which a slow rank of its host has yet to read.
TEST(Schedules, MisleadNoRankThatReadsAnAbortedInput) {
  int cut_short = 0;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    expect_no_abort_misleads(
        {.layout = "aab", .seed = seed, .zero_copy = 100, .aborting_rank = 1, .slowness = 30},
        sums_in_place(3, 1, seed), cut_short);
  }
  EXPECT_GE(cut_short, 30);
}

/// A rank that is alone on its host makes no hops, so only the proxy's protocol is at stake.
int proxy_failures_with(Defect defect) {
  int failures = 0;
  for (std::uint64_t seed = 0; seed < 10; ++seed)
    failures +=
        run_across_hosts({.seed = seed, .defect = defect}, sums_in_place(2, 4, seed)).is_right()
            ? 0
            : 1;
  return failures;
}

TEST(PlantedProxyDefects, NoneIsNoFailure) { EXPECT_EQ(proxy_failures_with(Defect::none), 0); }
TEST(PlantedProxyDefects, ARemovedBarrierIsCaught) {
  EXPECT_GE(proxy_failures_with(Defect::removed_barrier), 5);
}
TEST(PlantedProxyDefects, AKernelsWeakenedReleaseIsCaught) {
  EXPECT_GE(proxy_failures_with(Defect::weakened_release), 5);
}
TEST(PlantedProxyDefects, TheProxysWeakenedReleaseIsCaught) {
  EXPECT_GE(proxy_failures_with(Defect::weakened_proxy_release), 5);
}

}  // namespace
}  // namespace allfold::simulator

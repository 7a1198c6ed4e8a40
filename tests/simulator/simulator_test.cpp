#include <gtest/gtest.h>

#include <map>
#include <vector>

#include "plan/gpu_topology.hpp"
#include "simulator/job.hpp"
#include "util/text.hpp"

namespace allfold::simulator {
namespace {

using testing::make_scenario;
using testing::Random;
using testing::Recipe;
using testing::Scenario;

constexpr std::size_t most_bytes = 200;

std::vector<Scenario> repeat(const Recipe& recipe, int calls, Random& random) {
  std::vector<Scenario> scenarios(calls);
  for (Scenario& scenario : scenarios) scenario = make_scenario(recipe, random);
  return scenarios;
}

/// Enough calls of every kind to wrap the epochs several times.
Outcome expect_random_calls_right(const Setting& setting) {
  Random random(setting.seed);
  std::vector<Recipe> recipes(24);
  std::vector<Scenario> scenarios;
  for (Recipe& recipe : recipes) {
    recipe = testing::random_recipe(setting.ranks, most_bytes, random);
    scenarios.push_back(make_scenario(recipe, random));
  }
  Outcome outcome = run_job(setting, scenarios);
  EXPECT_TRUE(outcome.is_right()) << "seed " << setting.seed << (outcome.stuck_on ? ", stuck" : "")
                                  << (outcome.mismatch ? ", mismatch: " : ": ")
                                  << describe(recipes[outcome.wrong_call.value_or(0)]);
  return outcome;
}

class EveryChoice : public ::testing::TestWithParam<Choice> {};

TEST_P(EveryChoice, GivesTheRightBytesOnEverySchedule) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    expect_random_calls_right(
        {.ranks = 2 + static_cast<int>(seed % 4), .forced = GetParam(), .seed = seed});
  }
  expect_random_calls_right({.ranks = 9, .forced = GetParam(), .seed = 12});
}

void expect_disagreements_reported(Setting setting) {
  setting.ranks = 3;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    setting.seed = seed;
    Random random(seed);
    const Recipe ours{.ranks = 3, .count = random() % 100, .type = DataType::float32};
    Recipe theirs = ours;
    switch (seed % 4) {
      case 0: theirs.count = ours.count + 1 + random() % 500; break;
      case 1: theirs.type = DataType::int32; break;
      case 2: theirs.op = Op::max; break;
      default: theirs.kind = CallKind::broadcast;
    }
    std::vector<Scenario> scenarios = repeat(ours, 3, random);
    scenarios[1][seed % 3] = make_scenario(theirs, random)[seed % 3];
    const Outcome outcome = run_job(setting, scenarios);
    ASSERT_TRUE(outcome.mismatch) << "seed " << seed;
    EXPECT_EQ(outcome.mismatch->call, 2U);
    EXPECT_NE(outcome.mismatch->signature, outcome.mismatch->theirs);
    EXPECT_NE(outcome.wrong_call, 0U);
    EXPECT_EQ(outcome.finished, std::vector<std::uint64_t>(3, 1)) << "seed " << seed;
    EXPECT_FALSE(outcome.misleads) << "seed " << seed;
    EXPECT_FALSE(outcome.overran);
  }
}

TEST_P(EveryChoice, ReportsADisagreementAndWritesNothingAstray) {
  expect_disagreements_reported({.forced = GetParam()});
}

std::vector<Scenario> random_collectives(int ranks, int calls, Random& random) {
  std::vector<Scenario> scenarios;
  while (std::ssize(scenarios) < calls) {
    const Recipe recipe = testing::random_recipe(ranks, most_bytes, random);
    if (recipe.kind != CallKind::send) scenarios.push_back(make_scenario(recipe, random));
  }
  return scenarios;
}

TEST_P(EveryChoice, RunsManyCallsInOneKernel) {
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    Random random(seed);
    const int ranks = 2 + static_cast<int>(seed);
    const Outcome outcome =
        run_job({.ranks = ranks, .forced = GetParam(), .seed = seed, .one_kernel = true},
                random_collectives(ranks, 12, random));
    EXPECT_TRUE(outcome.is_right()) << "seed " << seed;
    EXPECT_EQ(outcome.finished, std::vector<std::uint64_t>(ranks, 12));
  }
}

/// Rank 0 alone gives up, at any moment. Each output on each rank is then right or all ones.
void expect_no_output_misleads(Setting setting, std::uint64_t seeds) {
  constexpr int calls = 6;
  int cut_short = 0;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    Random random(seed);
    setting.seed = seed;
    setting.ranks = 2 + static_cast<int>(seed % 2);
    setting.abort_at = random() % 4000;
    setting.one_kernel = setting.offers == 0 && !setting.time_sliced && seed % 3 == 0;
    const Outcome outcome = run_job(setting, random_collectives(setting.ranks, calls, random));
    EXPECT_FALSE(outcome.misleads || outcome.overran) << "seed " << seed;
    cut_short += outcome.finished[0] < calls ? 1 : 0;
  }
  EXPECT_GT(cut_short, 0);
}

TEST_P(EveryChoice, LeavesEveryOutputRightOrAllOnesAfterAnAbort) {
  expect_no_output_misleads({.forced = GetParam()}, 16);
}

TEST_P(EveryChoice, ReportsEqualCallsWithDifferentNumbers) {
  Random random(1);
  const Outcome outcome = run_job({.forced = GetParam(), .out_of_step = 1},
                                  repeat({.ranks = 2, .count = 64}, 2, random));
  EXPECT_TRUE(outcome.mismatch);
  EXPECT_EQ(outcome.finished, std::vector<std::uint64_t>(2, 0));
  EXPECT_FALSE(outcome.misleads);
}

INSTANTIATE_TEST_SUITE_P(Simulator, EveryChoice,
                         ::testing::Values(Choice{}, Choice{Algorithm::one_shot, Protocol::ll},
                                           Choice{Algorithm::two_shot, Protocol::ll},
                                           Choice{Algorithm::one_shot, Protocol::ll128},
                                           Choice{Algorithm::two_shot, Protocol::ll128},
                                           Choice{Algorithm::one_shot, Protocol::simple},
                                           Choice{Algorithm::two_shot, Protocol::simple},
                                           Choice{Algorithm::one_shot, Protocol::direct},
                                           Choice{Algorithm::two_shot, Protocol::direct},
                                           Choice{Algorithm::general, Protocol::simple}),
                         [](const auto& info) {
                           return concat(info.param.algorithm, "_", info.param.protocol);
                         });

TEST(Simulator, KernelsThatPauseAtGatesGiveTheRightBytes) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    const Choice forced{seed % 2 == 0 ? Algorithm::automatic : Algorithm::two_shot,
                        seed % 3 == 0 ? Protocol::ll : Protocol::automatic};
    expect_random_calls_right({.ranks = 2 + static_cast<int>(seed % 3),
                               .forced = forced,
                               .time_sliced = true,
                               .seed = seed});
  }
}

TEST(Simulator, KernelsThatPauseAtGatesLeaveNoOutputThatMisleads) {
  expect_no_output_misleads({.time_sliced = true}, 16);
}

TEST(Simulator, ThePipelinePausesAtGatesToo) {
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    expect_random_calls_right({.ranks = 2 + static_cast<int>(seed),
                               .forced = {Algorithm::general},
                               .time_sliced = true,
                               .seed = seed});
  }
}

TEST(Simulator, NoPacketFromBeforeAWrapIsAccepted) {
  for (int gap = 12; gap < 36; ++gap) {
    Random random(gap);
    const Recipe longer{.ranks = 2, .count = 16};
    std::vector<Scenario> scenarios = repeat({.kind = CallKind::barrier, .ranks = 2}, gap, random);
    scenarios.front() = make_scenario(longer, random);
    scenarios.back() = make_scenario(longer, random);
    for (std::uint64_t seed = 0; seed < 6; ++seed) {
      const Setting setting{
          .forced = {Algorithm::one_shot, seed < 4 ? Protocol::ll : Protocol::ll128}, .seed = seed};
      EXPECT_TRUE(run_job(setting, scenarios).is_right()) << "gap " << gap << ", seed " << seed;
    }
  }
}

TEST(Simulator, ShortSumsOfWholeVectorsMixWithRanksThatTakeTheLongWay) {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const int ranks = 2 << seed % 2;
    std::vector<Scenario> scenarios(20);
    for (Scenario& scenario : scenarios)
      scenario =
          make_scenario({.ranks = ranks, .count = random() % 5 * 8, .in_place = true}, random);
    const Setting setting{
        .ranks = ranks, .forced = {Algorithm::one_shot, Protocol::ll}, .seed = seed};
    EXPECT_TRUE(run_job(setting, scenarios).is_right()) << "seed " << seed;
  }
}

TEST(Simulator, AReceiveOfAnotherSizeIsReported) {
  for (const std::size_t count : {0, 2, 4, 500}) {
    Random random(count);
    Recipe ring{.kind = CallKind::send, .ranks = 2, .count = 3, .root = 1};
    Scenario scenario = make_scenario(ring, random);
    ring.count = count;
    scenario[1] = make_scenario(ring, random)[1];
    const Outcome outcome = run_job({.seed = count}, {scenario});
    ASSERT_TRUE(outcome.mismatch);
    EXPECT_EQ(outcome.mismatch->signature.count + outcome.mismatch->theirs.count, 3 + count);
    EXPECT_FALSE(outcome.overran);
  }
}

TEST(Simulator, WaitsNameTheAbsentRankAndEndWhenToldTo) {
  Random random(1);
  const Outcome outcome =
      run_job({.ranks = 4, .absent = 2}, repeat({.ranks = 4, .count = 100}, 3, random));
  EXPECT_EQ(outcome.stuck_on, std::vector<int>{2});
}

TEST(Simulator, ATornCacheLineIsCaught) {
  int failures = 0;
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    Random random(seed);
    const Setting setting{
        .forced = {.protocol = Protocol::ll128}, .defect = Defect::torn_line, .seed = seed};
    failures += run_job(setting, repeat({.ranks = 2, .count = 160}, 8, random)).is_right() ? 0 : 1;
  }
  EXPECT_GE(failures, 5);
}

/// Declined offers go on by packets of both kinds, and staged.
Setting offering(unsigned offers, int ranks, std::uint64_t seed) {
  Setting setting{.ranks = ranks, .seed = seed, .offers = offers};
  setting.thresholds.lend_from = Threshold{0};
  setting.thresholds.ll_up_to = Threshold{16};
  if (seed % 2 == 1) setting.thresholds.ll128_up_to = Threshold{64};
  return setting;
}

TEST(Offers, AreAcceptedIfEveryRankMakesOne) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    const Outcome outcome =
        expect_random_calls_right(offering(100, 2 + static_cast<int>(seed % 3), seed));
    EXPECT_GT(outcome.accepted, 10);
  }
}

TEST(Offers, GiveWayToRanksThatMakeNone) {
  int accepted = 0;
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    const Outcome outcome =
        expect_random_calls_right(offering(70, 2 + static_cast<int>(seed % 3), seed));
    accepted += outcome.accepted;
    EXPECT_GT(outcome.declined, 0);
  }
  EXPECT_GT(accepted, 50);
}

TEST(Offers, ReportADisagreementAndWriteNothingAstray) {
  for (const unsigned offers : {100, 60}) expect_disagreements_reported(offering(offers, 3, 0));
}

TEST(Offers, LeaveEveryOutputRightOrAllOnesAfterAnAbort) {
  for (const unsigned offers : {100, 70}) expect_no_output_misleads(offering(offers, 2, 0), 40);
}

TEST(Offers, WaitsNameOnlyTheAbsentRank) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    Random random(seed);
    Setting setting = offering(seed == 0 ? 100 : 50, 4, 2 * seed + 2);
    setting.absent = 2;
    const Outcome outcome = run_job(setting, repeat({.ranks = 4, .count = 100}, 1, random));
    EXPECT_EQ(outcome.stuck_on, std::vector<int>{2});
  }
}

TEST(Offers, AWeakenedReleaseIsCaught) {
  int failures = 0;
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    Random random(seed);
    Setting setting = offering(100, 3, 2 * seed);
    const std::vector<Scenario> scenarios = repeat({.ranks = 3, .count = 160}, 16, random);
    EXPECT_TRUE(run_job(setting, scenarios).is_right());
    setting.defect = Defect::weakened_release;
    failures += run_job(setting, scenarios).is_right() ? 0 : 1;
  }
  EXPECT_GE(failures, 3);
}

/// Calls that have loops of their own in the zero-copy kernel, and fused calls whose rows fit in
/// any scratch memory.
std::vector<Scenario> decode_calls(int ranks, int calls, Random& random) {
  constexpr std::array kinds{CallKind::all_reduce, CallKind::reduce_scatter, CallKind::all_gather};
  std::vector<Scenario> scenarios;
  while (std::ssize(scenarios) < calls) {
    testing::FusedRecipe fused =
        testing::random_fused_recipe(ranks, random() % (random() % 2 == 0 ? 4 : 30), 1, random);
    fused.row_length = random() % 4 == 0 ? 1 + random() % 3 : 16 / size_of(fused.type);
    const Recipe plain{.kind = kinds.at(random() % kinds.size()),
                       .ranks = ranks,
                       .count = 8 * (1 + random() % 12),
                       .in_place = true,
                       .misaligned = random() % 8 == 0};
    scenarios.push_back(random() % 3 == 0 ? make_scenario(plain, random)
                                          : make_scenario(fused, random));
  }
  return scenarios;
}

Setting decoding(std::uint64_t seed, int ranks) {
  Setting setting = offering(std::array{100U, 70U, 1U}.at(seed % 3), ranks, seed);
  setting.is_captured = true;
  return setting;
}

TEST(Decode, GivesTheRightBytesOnEverySchedule) {
  int offers = 0;
  for (std::uint64_t seed = 0; seed < 15; ++seed) {
    Random random(seed);
    const int ranks = 2 + static_cast<int>(seed % 4);
    const Outcome outcome = run_job(decoding(seed, ranks), decode_calls(ranks, 20, random));
    EXPECT_TRUE(outcome.is_right() && !outcome.overran)
        << "seed " << seed << ", call " << outcome.wrong_call.value_or(-1);
    offers += outcome.fused_offers;
  }
  EXPECT_GT(offers, 100);
}

TEST(Decode, LeavesAllResultsRightOrAllOnesAfterAnAbort) {
  int cut_short = 0;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    Random random(seed);
    Setting setting = decoding(seed, 2 + static_cast<int>(seed % 2));
    setting.abort_at = random() % 4000;
    const Outcome outcome = run_job(setting, decode_calls(setting.ranks, 6, random));
    EXPECT_FALSE(outcome.misleads || outcome.overran) << "seed " << seed;
    cut_short += outcome.finished[0] < 6 ? 1 : 0;
  }
  EXPECT_GT(cut_short, 10);
}

TEST(Decode, AWeakenedReleaseIsCaught) {
  int failures = 0;
  for (std::uint64_t seed = 0; seed < 9; ++seed) {
    Random random(seed);
    Setting setting = decoding(seed, 2);
    setting.defect = Defect::weakened_release;
    failures += run_job(setting, decode_calls(2, 20, random)).is_right() ? 0 : 1;
  }
  EXPECT_GE(failures, 4);
}

/// A sum that NVLS can make, of up to 12 vectors for each rank.
Recipe nvls_recipe(int ranks, Random& random) {
  const DataType type = plan::nvls_types[random() % plan::nvls_types.size()];
  return {.kind = random() % 4 == 0 ? CallKind::reduce : CallKind::all_reduce,
          .ranks = ranks,
          .count = random() % 13 * ranks * 16 / size_of(type),
          .type = type,
          .root = static_cast<int>(random() % ranks),
          .in_place = random() % 2 == 0,
          .misaligned = random() % 2 == 0};
}

TEST(Multimem, MixesWithEveryOtherCallOnEverySchedule) {
  std::map<Algorithm, int> ran;
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    const int ranks = seed == 0 ? 8 : 2 << seed % 2;
    Random random(seed);
    std::vector<Scenario> scenarios(20);
    for (Scenario& scenario : scenarios) {
      scenario =
          make_scenario(random() % 2 == 0 ? nvls_recipe(ranks, random)
                                          : testing::random_recipe(ranks, most_bytes, random),
                        random);
    }
    Setting setting{.ranks = ranks, .seed = seed, .multicast = true};
    setting.thresholds.one_shot_up_to = Threshold{32};
    setting.thresholds.two_shot_up_to = Threshold{100};
    setting.thresholds.multimem_one_shot_up_to = Threshold{ranks * 16U * 5};
    setting.thresholds.multimem_two_shot_up_to = Threshold{ranks * 16U * 10};
    const Outcome outcome = run_job(setting, scenarios);
    EXPECT_TRUE(outcome.is_right())
        << "seed " << seed << ", call " << outcome.wrong_call.value_or(-1);
    for (const Choice choice : outcome.choices) ++ran[choice.algorithm];
  }
  for (const Algorithm algorithm :
       {Algorithm::multimem_one_shot, Algorithm::multimem_two_shot, Algorithm::general}) {
    EXPECT_GE(ran[algorithm], 10) << name(algorithm);
  }
}

TEST(Multimem, NoRankLeavesTheViewWhileAnotherReadsIt) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const Choice forced{seed % 2 == 0 ? Algorithm::multimem_one_shot
                                      : Algorithm::multimem_two_shot};
    const Setting setting{.ranks = 4, .forced = forced, .seed = seed, .multicast = true};
    const Outcome outcome = run_job(setting, repeat({.ranks = 4, .count = 96}, 1, random));
    EXPECT_EQ(outcome.choices[0].algorithm, forced.algorithm);
    EXPECT_TRUE(outcome.is_right()) << "seed " << seed;
  }
}

TEST(Multimem, ARankThatChoseAnotherAlgorithmIsReported) {
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    Random random(seed);
    std::vector<Scenario> scenarios = repeat({.ranks = 2, .count = 64}, 3, random);
    scenarios[1][1] = make_scenario({.ranks = 2, .count = 63}, random)[1];
    Setting setting{.seed = seed, .multicast = true};
    setting.thresholds.multimem_one_shot_up_to = Threshold{seed % 2 * 1000};
    const Outcome outcome = run_job(setting, scenarios);
    ASSERT_TRUE(outcome.mismatch) << "seed " << seed;
    EXPECT_EQ(outcome.mismatch->call, 2U);
    EXPECT_FALSE(outcome.overran);
  }
}

/// How many of ten schedules go wrong.
int failures_with(Defect defect, Algorithm algorithm) {
  int failures = 0;
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    Random random(seed);
    const Setting setting{.ranks = 2,
                          .forced = {algorithm, Protocol::simple},
                          .defect = defect,
                          .seed = seed,
                          .multicast = true};
    failures += run_job(setting, repeat({.ranks = 2, .count = 160}, 16, random)).is_right() ? 0 : 1;
  }
  return failures;
}

class PlantedDefects : public ::testing::TestWithParam<Algorithm> {};

TEST_P(PlantedDefects, NoneIsFoundWhereNoneIs) {
  EXPECT_EQ(failures_with(Defect::none, GetParam()), 0);
}
TEST_P(PlantedDefects, ARemovedBarrierIsCaught) {
  EXPECT_GE(failures_with(Defect::removed_barrier, GetParam()), 5);
}
TEST_P(PlantedDefects, AWeakenedReleaseIsCaught) {
  EXPECT_GE(failures_with(Defect::weakened_release, GetParam()), 5);
}
TEST_P(PlantedDefects, AnEarlyReuseOfASlotIsCaught) {
  EXPECT_GE(failures_with(Defect::early_reuse, GetParam()), 5);
}

INSTANTIATE_TEST_SUITE_P(Simulator, PlantedDefects,
                         ::testing::Values(Algorithm::one_shot, Algorithm::general,
                                           Algorithm::multimem_one_shot,
                                           Algorithm::multimem_two_shot),
                         [](const auto& info) { return concat(info.param); });

}  // namespace
}  // namespace allfold::simulator

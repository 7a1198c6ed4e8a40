#include <gtest/gtest.h>

#include "plan/gpu_plan.hpp"

namespace allfold::plan {
namespace {

constexpr std::size_t kib = 1024;
constexpr GpuTopology under_mps{.ranks = 4,
                                .channels = 33,
                                .slot_bytes = 128 * kib,
                                .piece_bytes = 32 * kib,
                                .packet_bytes = 4 * kib,
                                .queues = 16,
                                .queue_bytes = 128 * kib};

Choice choose(std::size_t bytes, const GpuTopology& topology, Choice forced = {}) {
  return plan_gpu(CallKind::all_reduce, bytes, topology, forced).choice;
}

TEST(GpuPlan, LongerMessagesTakeFewerBytesAndMoreHops) {
  EXPECT_EQ(choose(kib, under_mps), (Choice{Algorithm::one_shot, Protocol::ll}));
  EXPECT_EQ(choose(256 * kib, under_mps), (Choice{Algorithm::two_shot, Protocol::ll}));
  EXPECT_EQ(choose(16384 * kib, under_mps), (Choice{Algorithm::two_shot, Protocol::simple}));
}

TEST(GpuPlan, ThePlacementDecidesForLongMessages) {
  GpuTopology threads = under_mps;
  threads.shared_addresses = true;
  EXPECT_EQ(choose(16384 * kib, threads), (Choice{Algorithm::two_shot, Protocol::direct}));
  GpuTopology taking_turns = under_mps;
  taking_turns.time_sliced = true;
  EXPECT_EQ(choose(16384 * kib, taking_turns), (Choice{Algorithm::one_shot, Protocol::simple}));
}

TEST(GpuPlan, ATuningMovesEachThreshold) {
  GpuTopology tuned = under_mps;
  tuned.thresholds = {.ll_up_to = Threshold{2 * kib}, .one_shot_up_to = Threshold{4 * kib}};
  EXPECT_EQ(choose(2 * kib, tuned), (Choice{Algorithm::one_shot, Protocol::ll}));
  EXPECT_EQ(choose(4 * kib, tuned), (Choice{Algorithm::one_shot, Protocol::simple}));
  EXPECT_EQ(choose(8 * kib, tuned), (Choice{Algorithm::two_shot, Protocol::ll}));
  EXPECT_EQ(choose(9 * kib, tuned), (Choice{Algorithm::two_shot, Protocol::simple}));
  // Packets are polled, and processes that take turns must never spin.
  tuned.time_sliced = true;
  EXPECT_EQ(choose(2 * kib, tuned).protocol, Protocol::simple);
}

TEST(GpuPlan, AForcedChoiceCoversAnySizeWithinTheScratchMemory) {
  for (const Algorithm algorithm : {Algorithm::one_shot, Algorithm::two_shot}) {
    for (const Protocol protocol : {Protocol::ll, Protocol::simple}) {
      for (std::size_t bytes = 0; bytes < std::size_t{1} << 35U; bytes = bytes * 3 + 1) {
        const GpuPlan plan =
            plan_gpu(CallKind::all_reduce, bytes, under_mps, {algorithm, protocol});
        const bool two_shot = algorithm == Algorithm::two_shot;
        const std::size_t staged = two_shot ? under_mps.piece_bytes : under_mps.slot_bytes;
        EXPECT_EQ(plan.choice, (Choice{algorithm, protocol}));
        EXPECT_LE(plan.chunk, protocol == Protocol::ll ? under_mps.packet_bytes : staged);
        EXPECT_LE(plan.channels, under_mps.channels);
        EXPECT_GE(plan.span * (two_shot ? 4 : 1), bytes);
        EXPECT_GE(plan.chunk * plan.channels * (plan.hops / (two_shot ? 2 : 1)), plan.span);
      }
    }
  }
}

}  // namespace
}  // namespace allfold::plan

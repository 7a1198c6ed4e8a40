#include <gtest/gtest.h>

#include <set>

#include "plan/gpu_placement.hpp"
#include "plan/gpu_plan.hpp"
#include "plan/gpu_rms_norm.hpp"
#include "plan/gpu_selector.hpp"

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
  return select_gpu({.bytes = bytes}, topology, forced).plan.choice;
}

bool takes_single_launch(const GpuCall& call, const GpuTopology& topology, Choice forced) {
  return is_single_launch(select_gpu(call, topology, forced, {.has_all_ranks = true}).kernel);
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
  GpuTopology time_sliced = under_mps;
  time_sliced.time_sliced = true;
  EXPECT_EQ(choose(16384 * kib, time_sliced), (Choice{Algorithm::one_shot, Protocol::simple}));
}

TEST(GpuPlan, ATuningMovesEachThreshold) {
  GpuTopology tuned = under_mps;
  tuned.thresholds = {.ll_up_to = Threshold{2 * kib}, .one_shot_up_to = Threshold{4 * kib}};
  EXPECT_EQ(choose(2 * kib, tuned), (Choice{Algorithm::one_shot, Protocol::ll}));
  EXPECT_EQ(choose(4 * kib, tuned), (Choice{Algorithm::one_shot, Protocol::simple}));
  EXPECT_EQ(choose(8 * kib, tuned), (Choice{Algorithm::two_shot, Protocol::ll}));
  EXPECT_EQ(choose(9 * kib, tuned), (Choice{Algorithm::two_shot, Protocol::simple}));
  // Packets are polled, and time-sliced processes must never spin.
  tuned.time_sliced = true;
  EXPECT_EQ(choose(2 * kib, tuned).protocol, Protocol::simple);
}

TEST(GpuPlan, AForcedChoiceCoversAnySizeWithinTheScratchMemory) {
  for (const Algorithm algorithm : {Algorithm::one_shot, Algorithm::two_shot}) {
    for (const Protocol protocol : {Protocol::ll, Protocol::simple}) {
      for (std::size_t bytes = 0; bytes < std::size_t{1} << 35U; bytes = bytes * 3 + 1) {
        const GpuPlan plan = select_gpu({.bytes = bytes}, under_mps, {algorithm, protocol}).plan;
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

TEST(GpuPlan, ThePipelineTakesOneHopMoreThanItHasRounds) {
  const GpuCall call{.bytes = 10 * 4 * 33 * under_mps.piece_bytes};
  EXPECT_EQ(select_gpu(call, under_mps, {Algorithm::two_shot}).plan.hops, 20);
  EXPECT_EQ(select_gpu(call, under_mps, {Algorithm::general}).plan.hops, 11);
}

TEST(GpuPlan, DirectFromKeepsKernelsOffTheCallersBuffers) {
  GpuTopology threads = under_mps;
  threads.shared_addresses = true;
  threads.thresholds.direct_from = Threshold{8192 * kib};
  EXPECT_FALSE(takes_single_launch({.bytes = 8191 * kib}, threads, {}));
  EXPECT_TRUE(takes_single_launch({.bytes = 8192 * kib}, threads, {}));
  EXPECT_EQ(choose(8191 * kib, threads).protocol, Protocol::simple);
  // Each rank knows only its own sizes, yet all must choose alike.
  const auto uneven = [&](std::size_t bytes) {
    return select_gpu({CallKind::all_to_all_uneven, bytes}, threads, {}).choice.protocol;
  };
  EXPECT_EQ(uneven(0), Protocol::direct);
  threads.thresholds.direct_from = Threshold{Threshold::unlimited};
  EXPECT_EQ(uneven(1 << 30), Protocol::simple);
}

TEST(GpuPlan, OneKernelForAllRanksYieldsToAForcedChoice) {
  GpuTopology threads = under_mps;
  threads.shared_addresses = true;
  for (const Choice forced : {Choice{}, {Algorithm::two_shot}, {.protocol = Protocol::direct}})
    EXPECT_TRUE(takes_single_launch({.bytes = kib}, threads, forced));
  for (const Choice forced :
       {Choice{Algorithm::one_shot}, {Algorithm::general}, {.protocol = Protocol::simple}})
    EXPECT_FALSE(takes_single_launch({.bytes = kib}, threads, forced));
  EXPECT_TRUE(takes_single_launch({CallKind::all_gather, kib}, threads, {Algorithm::general}));
  EXPECT_FALSE(takes_single_launch({.bytes = kib}, under_mps, {}));
}

TEST(GpuPlan, ATypeThatFailedTheSelfTestStaysOffNvls) {
  GpuTopology nvlink = under_mps;
  nvlink.separate_gpus = nvlink.relaxed = true;
  nvlink.multicast = set_of(DataType::float32);
  EXPECT_EQ(choose(kib, nvlink).algorithm, Algorithm::multimem_one_shot);
  const GpuSelection other = select_gpu({.bytes = kib, .type = DataType::bfloat16}, nvlink, {});
  EXPECT_EQ(other.choice.algorithm, Algorithm::one_shot);
  EXPECT_STREQ(other.no_multimem, "NVLS failed its self-test for this type");
}

constexpr GpuTopology with(bool GpuTopology::*flag, GpuTopology topology = under_mps) {
  topology.*flag = true;
  return topology;
}

constexpr GpuTopology with_ranks(int ranks) {
  GpuTopology topology = under_mps;
  topology.ranks = ranks;
  return topology;
}

TEST(GpuSelect, NamesTheKernel) {
  using enum GpuKernel;
  using enum CallKind;
  constexpr GpuTopology mps = with(&GpuTopology::can_zero_copy);
  constexpr GpuTopology threads = with(&GpuTopology::shared_addresses, mps);
  constexpr LaunchFacts lone{.is_alone = true, .is_aligned = true};
  constexpr LaunchFacts misaligned{.is_alone = true};
  constexpr LaunchFacts registered{.is_alone = true, .is_registered = true, .is_aligned = true};
  constexpr LaunchFacts replayed{
      .is_alone = true, .is_registered = true, .is_aligned = true, .is_captured = true};
  constexpr LaunchFacts all{.has_all_ranks = true};
  constexpr std::size_t mib = kib * kib;
  constexpr Choice packets{Algorithm::one_shot, Protocol::ll};
  struct Row {
    GpuKernel kernel;
    GpuCall call;
    GpuTopology topology;
    LaunchFacts facts;
    Choice forced{};
  };
  const std::vector<Row> rows{
      {fixed_rank_ll, {all_reduce, kib}, mps, lone},
      {fixed_rank_ll, {all_reduce, kib, DataType::bfloat16, Op::avg}, with_ranks(8), lone},
      {fixed_rank_ll, {all_reduce, kib}, with_ranks(3), lone},
      {fixed_rank_ll, {all_reduce, kib}, mps, registered},
      {fixed_rank_ll, {all_reduce, kib}, mps, replayed},
      {fixed_rank_ll, {all_reduce, 64 * kib}, mps, registered},
      {fixed_rank_ll, {all_reduce, 132 * kib}, mps, lone, packets},
      {fixed_rank_ll, {all_reduce, kib}, mps, misaligned},
      {fixed_rank_ll, {all_reduce, kib + 4}, mps, lone},
      {fixed_rank_ll, {barrier}, mps, registered},

      {ll, {all_reduce, 132 * kib + 16}, mps, lone, packets},
      {ll, {all_reduce, kib, DataType::float32, Op::avg}, with_ranks(3), lone},
      {ll, {reduce, kib + 4}, mps, misaligned},
      {ll, {all_reduce, 256 * kib}, mps, lone},
      {ll, {all_reduce, 256 * mib}, mps, lone, packets},
      {ll, {reduce, kib}, mps, lone},
      {ll, {reduce_scatter, kib}, mps, lone},
      {ll, {all_gather, kib, DataType::int64}, mps, lone},

      {generic, {all_reduce, kib}, mps, {.is_registered = true, .is_aligned = true}},
      {generic, {all_reduce, kib}, with_ranks(9), lone},
      {generic, {all_reduce, kib}, with(&GpuTopology::time_sliced), lone, packets},
      {generic, {all_reduce, kib, DataType::float64}, mps, lone},
      {generic, {all_reduce, kib, DataType::float32, Op::max}, mps, lone},
      {generic, {all_reduce, 256 * kib}, mps, misaligned},
      {generic, {all_reduce, 256 * mib + 16}, mps, lone, packets},
      {generic, {reduce_scatter, kib + 4}, mps, lone},
      {generic, {all_gather_uneven, kib}, mps, lone},
      {generic, {send, 16 * mib}, mps, registered},
      {generic, {all_reduce, 16 * mib}, mps, lone},

      {zero_copy, {all_reduce, 16 * mib}, mps, registered},
      {zero_copy, {all_reduce, 256 * kib}, mps, registered},
      {zero_copy, {all_reduce, 64 * kib}, mps, replayed},
      {zero_copy, {all_gather, kib}, mps, replayed},
      {zero_copy, {all_to_all, 16 * mib}, mps, registered},
      {zero_copy, {all_reduce, kib}, threads, registered, {.protocol = Protocol::direct}},
      {generic, {all_reduce, 16 * mib}, under_mps, registered},
      {generic, {all_reduce, 16 * mib}, mps, {.is_registered = true}},
      {generic, {all_reduce, 16 * mib}, mps, registered, {.protocol = Protocol::simple}},
      {generic, {all_gather_uneven, 16 * mib}, mps, registered},
      {generic,
       {all_to_all, 16 * mib},
       mps,
       {.is_alone = true, .is_registered = true, .in_place = true}},

      {single_launch_reduce, {all_reduce, kib}, threads, all},
      {single_launch_copy, {all_to_all, kib}, threads, all},
      {single_launch_copy, {all_reduce, kib}, with_ranks(1), all, packets},
      {single_launch_reduce,
       {all_reduce, kib, DataType::float32, Op::premul_sum},
       with_ranks(1),
       all},
      {generic, {all_to_all, kib}, threads, {.has_all_ranks = true, .in_place = true}},
      {generic, {all_reduce, kib}, threads, all, packets},
      {generic, {all_reduce, kib}, mps, all},
  };
  for (int index = 0; const Row& row : rows) {
    const GpuSelection selection = select_gpu(row.call, row.topology, row.forced, row.facts);
    EXPECT_EQ(name(selection.kernel), name(row.kernel))
        << "row " << index++ << ": " << selection.kernel_reason;
  }
}

/// Ranks that differed here would wait in different places.
TEST(GpuSelect, NoLocalFactChangesWhatTheRanksMustAgreeOn) {
  const GpuTopology topology = with(&GpuTopology::can_zero_copy);
  const auto agreed = [](const GpuPlan& plan) {
    return std::tuple{plan.choice, plan.span, plan.chunk, plan.channels, plan.hops};
  };
  for (const CollectiveRow& row : collective_table) {
    for (std::size_t bytes = 0; bytes < std::size_t{1} << 30U; bytes = bytes * 4 + 16) {
      const GpuCall call{row.kind, bytes};
      for (unsigned bits = 0; bits < 32; ++bits) {
        const LaunchFacts facts{false,
                                (bits & 1U) != 0,
                                (bits & 2U) != 0,
                                (bits & 4U) != 0,
                                (bits & 8U) != 0,
                                (bits & 16U) != 0};
        const GpuSelection selection = select_gpu(call, topology, {}, facts);
        EXPECT_EQ(agreed(selection.plan), agreed(select_gpu(call, topology, {}).plan));

        LaunchFacts unregistered = facts;
        unregistered.is_registered = false;
        EXPECT_EQ(selection.fallback, select_gpu(call, topology, {}, unregistered).kernel);
      }
    }
  }
}

/// Ranks that offered different algorithms would write to buffers that their peers are reading.
TEST(GpuSelect, NoLocalFactChangesWhatARankOffers) {
  for (const int ranks : {2, 3}) {
    const GpuTopology topology = with(&GpuTopology::can_zero_copy, with_ranks(ranks));
    for (std::size_t bytes = 16; bytes < std::size_t{1} << 24U; bytes *= 2) {
      std::set<Algorithm> offered;
      for (unsigned bits = 0; bits < 8; ++bits) {
        const GpuSelection selection =
            select_gpu({CallKind::all_reduce, bytes}, topology, {},
                       {false, true, true, (bits & 1U) != 0, (bits & 2U) != 0, (bits & 4U) != 0});
        if (selection.kernel == GpuKernel::zero_copy) offered.insert(selection.choice.algorithm);
      }
      EXPECT_LE(offered.size(), 1U) << bytes;
    }
  }
}

/// Ranks that are processes, on these GPUs.
GpuPlacement place(std::string_view gpus, GpuLink link = GpuLink::automatic, bool mps = true) {
  std::vector<GpuPeerInfo> peers;
  for (const char gpu : gpus) peers.push_back({peers.size(), {gpu}, 132, mps, link, 0, 0});
  return {peers, 0};
}

TEST(GpuPlacement, OnlyRanksWithAGpuEachTryMulticast) {
  EXPECT_TRUE(place("abcd").may_multicast());
  EXPECT_FALSE(place("abc").may_multicast());
  EXPECT_FALSE(place("abcc").may_multicast());
  EXPECT_FALSE(place("aaaa", GpuLink::peer).may_multicast());
  EXPECT_FALSE(place("abcd", GpuLink::host).may_multicast());
}

/// Whether the channels of a plan cover all rows, within their scratch memory.
bool fits(const FusedKernelPlan& plan, const FusedNorm& norm, const GpuTopology& topology) {
  if (plan.channels < 1 || plan.channels > topology.channels) return false;
  if (plan.row_channels != 0) {
    const std::size_t room =
        plan.choice.protocol == Protocol::ll ? topology.packet_bytes : longest_split_chunk;
    const std::size_t share = std::size_t{plan.split_chunk} * plan.split_steps;
    return plan.split_chunk <= room && share <= topology.slot_bytes &&
           share * plan.row_channels >= norm.row_bytes() &&
           share * (plan.row_channels - 1) < norm.row_bytes() &&
           std::cmp_equal(plan.channels, norm.rows * plan.row_channels);
  }
  const bool two_shot = plan.choice.algorithm == Algorithm::two_shot;
  return plan.shares.rank_rows * (two_shot ? topology.ranks : 1) >= norm.rows &&
         plan.shares.channel_rows * plan.channels >= plan.shares.rank_rows &&
         plan.shares.round_rows * norm.row_bytes() <=
             (two_shot ? topology.piece_bytes : topology.slot_bytes);
}

TEST(GpuPlacement, FusedCallsFitTheScratchMemoryAndShareOutLongInputs) {
  for (const std::string_view gpus : {"aa", "aaa", "aaaaaaaa", "ab", "abcde", "abcdefghijklmnop"}) {
    const GpuTopology topology = place(gpus).topology({}, false, {.peer_access = true});
    FusedNorm norm{};
    norm.type = DataType::bfloat16;
    for (const std::uint32_t length : {1, 8, 576, 4096, 4104, 7168, 8192, 8200, 16384}) {
      for (norm.rows = 0; norm.rows < 20'000; norm.rows += norm.rows / 4 + 1) {
        norm.row_length = length;
        const auto plan = plan_fused_kernel(norm, topology, {});
        ASSERT_TRUE(plan && fits(*plan, norm, topology))
            << gpus << ": " << norm.rows << " × " << length;
        EXPECT_TRUE(norm.rows <= 528 || plan->choice.algorithm == Algorithm::two_shot);
      }
    }
  }
}

TEST(GpuPlacement, ScratchStaysWithin60MiBForAnyNumberOfRanks) {
  std::string separate;
  for (char ranks = 1; ranks <= max_gpu_ranks; ++ranks) {
    separate.push_back(ranks);
    for (const std::string& gpus : {separate, std::string(ranks, 'a')}) {
      for (const bool mps : {false, true})
        EXPECT_LE(place(gpus, GpuLink::automatic, mps).geometry.region_bytes(), 60 * kib * kib)
            << int{ranks};
    }
  }
}

}  // namespace
}  // namespace allfold::plan

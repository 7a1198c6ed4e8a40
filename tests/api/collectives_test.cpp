// Every collective on every path, in every placement.
#include <numeric>

#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

void sweep(Communicator& comm, std::initializer_list<std::size_t> counts, Memory memory) {
  unsigned iteration = 0;
  for (const std::size_t count : counts) {
    for (const bool in_place : {false, true})
      exercise_everything(comm, {count, iteration++, in_place, memory});
  }
}

class Collectives : public testing::TestWithParam<Placement> {};

TEST_P(Collectives, AreRightAtEveryRankCountAndAcrossEachThreshold) {
  for (const int size : {1, 2, 3, 4, 5, 8}) {
    on_ranks(GetParam(), size, [](Communicator& comm) {
      sweep(comm, {0, 1, 2, 8, 9, 255, 257, 2049, 16'411, 70'001}, Memory::ordinary);
    });
  }
}

TEST_P(Collectives, AreRightOnEachForcedPath) {
  constexpr std::array choices{
      Choice{Algorithm::one_shot, Protocol::ll},     Choice{Algorithm::one_shot, Protocol::simple},
      Choice{Algorithm::one_shot, Protocol::direct}, Choice{Algorithm::two_shot, Protocol::simple},
      Choice{Algorithm::two_shot, Protocol::direct}, Choice{Algorithm::one_shot, Protocol::ll128}};
  for (const Choice choice : choices) {
    Options options = cpu();
    options.algorithm = choice.algorithm;
    options.protocol = choice.protocol;
    on_ranks(
        GetParam(), 3,
        [&](Communicator& comm) {
          sweep(comm, {0, 1, 2, 1017, 70'001}, Memory::allocated);
          exercise_all_reduce(comm, {.count = 100, .memory = Memory::allocated});
          const bool is_wide = choice.protocol == Protocol::ll128;
          EXPECT_EQ(comm.last_choice(),
                    (Choice{choice.algorithm, is_wide ? Protocol::ll : choice.protocol}));
        },
        options);
  }
}

TEST_P(Collectives, AreRightWhenOnlySomeRanksHaveRegisteredBuffers) {
  on_ranks(GetParam(), 4, [](Communicator& comm) {
    sweep(comm, {20'000, 150'001}, Memory::allocated_on_odd_ranks);
  });
}

TEST_P(Collectives, AreRightWhenZeroCopyBuffersTakeSeveralSteps) {
  on_ranks(GetParam(), 2, [](Communicator& comm) { sweep(comm, {1'100'003}, Memory::allocated); });
}

TEST_P(Collectives, AreRightWhenBuffersAreTooLongForTheCaches) {
  Options staged = cpu();
  staged.protocol = Protocol::simple;
  for (const int size : {2, 3}) {
    on_ranks(
        GetParam(), size, [](Communicator& comm) { sweep(comm, {1'100'003}, Memory::ordinary); },
        staged);
  }
}

TEST_P(Collectives, AreRightOn64Ranks) {
  on_ranks(GetParam(), 64, [](Communicator& comm) {
    exercise_everything(comm, {3});
    exercise_everything(comm, {4200, 1, true});
  });
}

TEST_P(Collectives, AreRightWhenCountersCrossAPowerOfTwo) {
  for (const unsigned bits : {16, 31, 32}) {
    const ScopedVariable epoch("ALLFOLD_FIRST_EPOCH", std::to_string((1ULL << bits) - 5));
    on_ranks(GetParam(), 3, [](Communicator& comm) {
      sweep(comm, {1, 70'001, 2}, Memory::ordinary);
    });
  }
}

TEST_P(Collectives, StageOnlyWhatPeersCannotRead) {
  on_ranks(GetParam(), 4, [](Communicator& comm) {
    exercise_all_reduce(comm, {2});
    EXPECT_EQ(comm.last_choice(), (Choice{Algorithm::one_shot, Protocol::ll}));
    exercise_all_reduce(comm, {.count = 1 << 18, .memory = Memory::allocated});
    EXPECT_EQ(comm.last_choice(), (Choice{Algorithm::two_shot, Protocol::direct}));
    exercise_all_reduce(comm, {1 << 18});
    EXPECT_EQ(comm.last_choice().protocol,
              GetParam() == Placement::threads ? Protocol::direct : Protocol::simple);
  });
}

TEST_P(Collectives, BarrierWaitsForTheLastRank) {
  const auto arrived = shared<std::atomic<int>>();
  on_ranks(GetParam(), 4, [&](Communicator& comm) {
    if (comm.rank() == 2) sleep_for(0.05);
    ++*arrived;
    comm.barrier();
    EXPECT_EQ(arrived->load(), 4);
  });
}

INSTANTIATE_TEST_SUITE_P(On, Collectives,
                         testing::Values(Placement::threads, Placement::processes,
                                         Placement::two_threads_a_process),
                         [](const auto& info) { return name(info.param); });

TEST(Reductions, UseEachRanksOwnScalar) {
  on_threads(3, [](Communicator& comm) {
    for (const std::size_t count : {3, 100'000}) {
      std::vector<float> reals(count, 2);
      comm.all_reduce(reals, ReduceOp::premul_sum(0.5 * comm.rank()));
      EXPECT_EQ(reals, std::vector<float>(count, 3));
      std::vector<int> whole(count, 2);
      const int scalar = comm.rank() + 1;
      comm.all_reduce(whole, ReduceOp::premul_sum_at(&scalar));
      EXPECT_EQ(whole, std::vector<int>(count, 12));
    }
  });
}

TEST(Reductions, CopyTheBitsOnOneRank) {
  Communicator comm(1, 0, UniqueId::generate_local(), cpu());
  const std::uint32_t odd_nan = 0xFFC0'1234;
  std::uint32_t result = 0;
  comm.all_reduce({&odd_nan, 1, DataType::float32}, {&result, 1, DataType::float32}, Op::avg);
  EXPECT_EQ(result, odd_nan);
}

TEST(EmptyCalls, TakeNullBuffersAndKeepRanksInStep) {
  on_threads(3, [](Communicator& comm) {
    const std::vector<std::size_t> none(3);
    comm.all_reduce({}, {}, Op::sum);
    comm.reduce({}, {}, Op::sum, 1);
    comm.reduce_scatter({}, {}, Op::sum);
    comm.reduce_scatter({}, {none}, {}, Op::sum);
    comm.all_gather({}, {});
    comm.all_gather({}, {}, Pieces{none});
    comm.gather({}, {}, 2);
    comm.scatter({}, {}, 0);
    comm.broadcast({}, {}, 1);
    comm.all_to_all({}, {});
    comm.all_to_all({}, {none}, {}, {none});
    exercise_all_reduce(comm, {5});
  });
}

TEST(Allocator, ServesPeersAfterFreeingAndGrowing) {
  on_processes(2, [](Communicator& comm) {
    const auto kept = allocate_array<char>(1 + 5000 * comm.rank(), Device::cpu());
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(kept.get()) % 256, 0U);
    unsigned iteration = 0;
    for (const std::size_t count : {30'000, 500'000, 30'000, 2'000'000, 40'000}) {
      exercise_all_reduce(comm, {count, iteration++, false, Memory::allocated});
    }
  });
}

TEST(Allocator, RefusesWhatItCannotGiveOrDidNotGive) {
  EXPECT_EQ(allocate(0, Device::cpu()), nullptr);
  expect_error<ResourceError>([] { deallocate(allocate(std::size_t{1} << 50U, Device::cpu())); },
                              {"1 PiB"});
  int local = 0;
  expect_error<InvalidArgumentError>([&] { deallocate(&local); }, {"not from allocate"});
}

}  // namespace
}  // namespace allfold::test

// Ranks that are alive, but abort, are interrupted, are late or have left.
#include <ctime>

#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

TEST(Abort, FreesARankStuckInTwoCommunicatorsInEitherOrder) {
  for (const int first : {0, 1}) {
    std::array pairs{Communicator::create_all(2, cpu()), Communicator::create_all(2, cpu())};
    in_parallel(3, [&](int index) {
      if (index < 2) {
        const Error error =
            expect_error<AbortedError>([&] { pairs[index][0].barrier(); }, {"rank 0 aborted"});
        EXPECT_EQ(error.ranks(), std::vector{0});
        return;
      }
      sleep_for(0.05);
      pairs[first][0].abort();
      pairs[1 - first][0].abort();
    });
    expect_error<AbortedError>([&] { pairs[0][1].barrier(); }, {"rank 0 aborted"});
  }
}

TEST(Abort, EndsAGroupAndFailsWhatElseItCutShort) {
  auto first = Communicator::create_all(2, cpu());
  auto second = Communicator::create_all(2, cpu());
  in_parallel(2, [&](int index) {
    if (index == 1) return sleep_for(0.2), first[1].abort();
    expect_error<AbortedError>(
        [&] {
          group([&] {
            second[0].barrier();
            first[0].barrier();
          });
        },
        {"rank 1 aborted"});
  });
  expect_error<AbortedError>([&] { second[1].barrier(); }, {"rank 0 gave up a group"});
}

TEST(Abort, InMidCallNeverLetsARankSucceedOrReadFreedMemory) {
  for (unsigned seed = 0; seed < 3 * exercises().size(); ++seed) {
    auto comms = Communicator::create_all(3, cpu());
    in_parallel(4, [&](int rank) {
      if (rank == 3) return sleep_for(0.0003 * (seed * 7 % 31)), comms[seed % 3].abort();
      expect_error<AbortedError>([&] {
        for (unsigned i = 0;; ++i)
          exercises()[seed % exercises().size()].run(comms[rank], {100'000, i, i % 2 == 1});
      });
    });
  }
}

TEST(Abort, AfterACallDoesNotFailThatCallOnOtherRanks) {
  for (int round = 0; round < 50; ++round) {
    on_threads(4, [&](Communicator& comm) {
      exercise_all_reduce(comm, {round % 2 == 0 ? 1U : 50'000U});
      comm.abort();
    });
  }
}

TEST(Abort, EndsAShrinkAndAPendingRequest) {
  auto comms = Communicator::create_all(2, cpu());
  const Request request = async([&] { comms[0].barrier(); });
  std::atomic<bool> over = false;
  in_parallel(2, [&](int index) {
    if (index == 1) return wait_until([&] { return comms[0].abort(), over.load(); });
    expect_error<AbortedError>([&] { return comms[0].shrink(); });
    over = true;
  });
  expect_error<AbortedError>([&] { request.wait(); });
}

TEST(Abort, ComesWithDestroyFromAnotherThread) {
  auto comms = Communicator::create_all(2, cpu());
  in_parallel(2, [&](int index) {
    if (index == 1) return sleep_for(0.3), comms[0].destroy();
    expect_error<AbortedError>([&] { comms[0].barrier(); });
  });
}

TEST(Interrupt, ReachesTheCallerAndNamesItToTheOthers) {
  struct Interrupted {};
  auto comms = Communicator::create_all(2, cpu());
  set_interrupt_check([] { throw Interrupted{}; });
  EXPECT_THROW(comms[0].barrier(), Interrupted);
  EXPECT_THROW(Communicator(2, 0, UniqueId::generate_local(), cpu()), Interrupted);
  set_interrupt_check(nullptr);
  expect_error<AbortedError>([&] { comms[1].barrier(); }, {"rank 0 was interrupted"});
}

/// Four ranks that give up after 0.3 s in a call, but not in set-up.
std::vector<Communicator> impatient_ranks() {
  for (;;) {
    try {
      return Communicator::create_all(4, cpu(0.3));
    } catch (const TimeoutError&) {
      continue;
    }
  }
}

TEST(Timeout, NamesTheLateRanksAndTheirLastCalls) {
  auto comms = impatient_ranks();
  std::array<float, 3> data{};
  comms[1].send(data, 3);
  const Error error = expect_error<TimeoutError>(
      [&] {
        group([&] {
          comms[0].barrier();
          comms[2].barrier();
        });
      },
      {"call 1, barrier()", "rank 1 and rank 3 did not arrive within 0.3 s",
       "last made call 1, send(3 × float32, to rank 3)", "made no call"});
  EXPECT_EQ(error.ranks(), (std::vector{1, 3}));
  expect_error<TimeoutError>([&] { comms[1].barrier(); }, {error.what()});
  expect_error<TimeoutError>([&] { return comms[1].shrink(); }, {"drops this rank"});
  in_parallel(2, [&](int half) { EXPECT_EQ(comms[2 * half].shrink({}, cpu()).rank(), half); });
}

TEST(Timeout, BlamesTheEndOfAChainOfWaits) {
  auto comms = impatient_ranks();
  std::array<float, 3> data{};
  const Error error = expect_error<TimeoutError>([&] {
    group([&] {
      for (int rank = 0; rank < 3; ++rank) comms[rank].recv({&data[rank], 1}, rank + 1);
    });
  });
  EXPECT_EQ(error.ranks(), std::vector{3});
}

TEST(Leaving, FailsOnlyTheCallsThatNeedThatRank) {
  auto comms = Communicator::create_all(3, cpu());
  std::array data{7};
  comms[2].send(std::array{8}, 0);
  comms[2].destroy();
  comms[0].recv(data, 2);
  comms[0].send(data, 1);
  comms[1].recv(data, 0);
  EXPECT_EQ(data[0], 8);
  const Error error =
      expect_error<PeerLostError>([&] { comms[0].barrier(); }, {"rank 2 exited or destroyed"});
  EXPECT_EQ(error.ranks(), std::vector{2});
}

TEST(Lateness, CostsTheWaitersAlmostNoProcessorTime) {
  on_threads(5, [](Communicator& comm) {
    const auto used = [] {
      timespec time{};
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
      return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
    };
    constexpr double delay = 5;
    const double before = used();
    if (comm.rank() == 3) sleep_for(delay);
    exercise_all_reduce(comm, {10});
    EXPECT_LT(used() - before, 0.05 * delay);
  });
}

TEST(Shrink, DropsTheListedRanksAndRefusesListsThatDiffer) {
  auto comms = Communicator::create_all(4, cpu());
  in_parallel(3, [&](int index) {
    Communicator smaller = comms[index + 1].shrink(std::array{0});
    EXPECT_EQ(smaller.rank(), index);
    exercise_all_reduce(smaller, {3});
  });
  in_parallel(2, [&](int rank) {
    const std::vector<int> exclude = rank == 0 ? std::vector{2, 3} : std::vector{2};
    expect_error<MismatchError>([&] { return comms[rank].shrink(exclude); }, {"different lists"});
  });
}

}  // namespace
}  // namespace allfold::test

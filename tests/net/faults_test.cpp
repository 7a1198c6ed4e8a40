#include <unistd.h>

#include <csignal>
#include <random>

#include "net/hosts.hpp"
#include "support/exercises.hpp"

namespace allfold::test {
namespace {

using Floats = std::vector<float>;

/// A rank that only sends may learn of a failure in its next call.
template <class Kind>
Error expect_failure(Communicator& comm, const std::function<void()>& call,
                     const std::vector<std::string>& parts) {
  return expect_error<Kind>(
      [&] {
        call();
        comm.barrier();
      },
      parts);
}

TEST_F(AcrossHosts, DisagreementFailsEveryRankAndShrinkMendsIt) {
  const std::vector<std::pair<std::string, std::function<void(Communicator&, bool)>>> cases{
      {"998 × float32",
       [](Communicator& comm, bool odd) {
         Floats data(odd ? 998 : 1000);
         comm.all_reduce(data, Op::sum);
       }},
      {"(0 × float32",
       [](Communicator& comm, bool odd) {
         Floats data(odd ? 0 : 1'000'000);
         comm.all_reduce(data, Op::sum);
       }},
      {"all_reduce_rms_norm(4 × 8 × float32, eps 1e-05, no residual)",
       [](Communicator& comm, bool odd) {
         Floats data(32);
         comm.all_reduce_rms_norm(data, data, {.weight = Floats(8), .eps = odd ? 1e-5 : 1e-6});
       }},
      {"all_reduce(32 × float32",
       [](Communicator& comm, bool odd) {
         Floats data(32);
         odd ? comm.all_reduce(data, Op::sum)
             : comm.all_reduce_rms_norm(data, data, {.weight = Floats(8)});
       }},
      {"root 1",
       [](Communicator& comm, bool odd) {
         Floats data(8);
         comm.broadcast(data, odd ? 1 : 0);
       }},
      {"barrier()",
       [](Communicator& comm, bool odd) {
         Floats data(8);
         odd ? comm.barrier() : comm.reduce(data, data, Op::max, 2);
       }},
  };
  on_hosts("aabcc", [&](Communicator& comm) {
    for (const auto& each : cases) {
      expect_failure<MismatchError>(comm, [&] { each.second(comm, comm.rank() == 3); },
                                    {"rank 3 passed", each.first});
      // A rank that only sends may fail a call later than the others.
      comm = comm.shrink({}, {}, {.check_retry = false});
      ASSERT_EQ(comm.size(), 5);
    }
    exercise_all_reduce(comm, {100});
  });
}

TEST_F(AcrossHosts, ASendThatDiffersFromItsReceive) {
  on_hosts("ab", [](Communicator& comm) {
    Floats data(10 + comm.rank());
    expect_failure<MismatchError>(
        comm, [&] { comm.rank() == 0 ? comm.send(data, 1) : comm.recv(data, 0); },
        {"rank 0 passed send(10", "rank 1 passed recv(11"});
  });
}

TEST_F(AcrossHosts, AbortEndsEveryRanksCall) {
  on_hosts("aab", [](Communicator& comm) {
    Floats data(1'000'000);
    if (comm.rank() == 2) {
      sleep_for(0.1);
      comm.abort();
    }
    EXPECT_EQ(expect_error<AbortedError>([&] { comm.all_reduce(data, Op::sum); }).ranks(),
              std::vector{2});
  });
}

TEST_F(ProcessesAcrossHosts, ATimeoutNamesEveryLateRankAndNoOther) {
  std::vector<Child> ranks = start_on_hosts("aabbcc", [](Communicator& comm) {
    comm.barrier();
    sleep_for(0.2);
    if (comm.rank() == 1) raise(SIGSTOP);
    if (comm.rank() == 4) sleep_for(60);
    comm.set_timeout(Seconds{1});
    const Error error = expect_error<TimeoutError>(
        [&] { comm.barrier(); },
        {"rank 1 and rank 4 did not arrive", "last made call 1, barrier()"});
    EXPECT_EQ(error.ranks(), (std::vector{1, 4}));
    Communicator rest = comm.shrink({}, cpu());
    EXPECT_EQ(rest.size(), 4);
    exercise_all_reduce(rest, {100});
  });
  join_all(ranks, {1, 4});
}

TEST_F(ProcessesAcrossHosts, StatusShowsEachRankOfThisMachineInOneJob) {
  std::vector<Child> ranks = start_on_hosts("aab", [&](Communicator& comm) {
    if (comm.rank() == 1) raise(SIGSTOP);
    comm.barrier();
  });
  wait_until([&] {
    return std::ranges::any_of(live_jobs(), [&](const JobStatus& job) {
      return job.ranks.size() == 3 && job.ranks[0].pid == ranks[0].pid() &&
             job.ranks[0].waiting_for == std::vector{1} && job.ranks[1].state == "stopped" &&
             job.ranks[2].state == "waiting";
    });
  });
  ranks[1].signal(SIGCONT);
  join_all(ranks);
}

TEST_F(ProcessesAcrossHosts, AKilledRankIsNamedInEveryCallAtSeededMoments) {
  std::mt19937 random(6);
  for (const Exercise& exercise : exercises()) {
    SCOPED_TRACE(exercise.name);
    const int victim = static_cast<int>(random() % 4);
    const std::size_t count = random() % 2 == 0 ? 10 : 100'000;
    const auto ready = shared<std::atomic<int>>();
    std::vector<Child> ranks = start_on_hosts("aabc", [&](Communicator& comm) {
      ++*ready;
      const Error error = expect_error<PeerLostError>(
          [&] {
            for (unsigned iteration = 0;; ++iteration) exercise.run(comm, {count, iteration});
          },
          {"rank " + std::to_string(victim) + " died"});
      EXPECT_EQ(error.ranks(), std::vector{victim});
      // The kill may part the survivors by a call. What follows is a new step on all of them.
      Communicator rest = comm.shrink({}, {}, {.check_retry = false});
      EXPECT_EQ(rest.size(), 3);
      exercise_all_reduce(rest, {100});
    });
    wait_until([&] { return *ready == 4; });
    sleep_for(static_cast<double>(random() % 50) / 1000);
    ranks[victim].signal(SIGKILL);
    join_all(ranks, {victim});
  }
}

TEST_F(ProcessesAcrossHosts, ARankKilledAmongTheBlocksOfAFusedCallIsNamed) {
  for (const int victim : {1, 2}) {
    // Its residual shows when the first of 8 blocks is done.
    constexpr std::size_t count = 8 << 20;
    const std::shared_ptr<void> watched = map_shared(count * sizeof(float));
    std::vector<Child> ranks = start_on_hosts("aab", [&](Communicator& comm) {
      Floats data(count, 1);
      Floats own(data.size());
      const Buffer residual{comm.rank() == victim ? watched.get() : own.data(), data.size(),
                            DataType::float32};
      const Error error = expect_error<PeerLostError>(
          [&] {
            for (;;)
              comm.all_reduce_rms_norm(data, data, {.weight = Floats(1024), .residual = residual});
          },
          {"all_reduce_rms_norm(8192 × 1024 ×", "rank " + std::to_string(victim) + " died"});
      EXPECT_EQ(error.ranks(), std::vector{victim});
    });
    wait_until([&] { return *static_cast<volatile float*>(watched.get()) != 0; });
    ranks[victim].signal(SIGKILL);
    join_all(ranks, {victim});
  }
}

TEST_F(ProcessesAcrossHosts, SurvivorsAgreeWhenTheIdsHostDiesAndAnotherRankDiesInShrink) {
  for (const double delay : {0.0, 0.01, 0.04}) {
    const auto shrinking = shared<std::atomic<int>>();
    const auto ready = shared<std::atomic<int>>();
    std::vector<Child> ranks = start_on_hosts("aaaaabbcc", [&](Communicator& comm) {
      ++*ready;
      if (comm.rank() < 5) sleep_for(60);
      while (comm.size() > 3) {
        expect_error<PeerLostError>(
            [&] {
              for (;;) comm.barrier();
            },
            {"died"});
        ++*shrinking;
        comm = comm.shrink();
      }
      exercise_all_reduce(comm, {100});
    });
    wait_until([&] { return *ready == 9; });
    for (int rank = 0; rank < 5; ++rank) ranks[rank].signal(SIGKILL);
    wait_until([&] { return *shrinking >= 4; });
    sleep_for(delay);
    ranks[5].signal(SIGKILL);
    join_all(ranks, {0, 1, 2, 3, 4, 5});
  }
}

TEST_F(ProcessesAcrossHosts, ADeathIsFoundAfterAllNeighboursHaveLeft) {
  std::vector<Child> ranks = start_on_hosts(
      "aaabbb",
      [&](Communicator& comm) {
        Floats data(1);
        if (comm.rank() == 0)
          expect_error<PeerLostError>([&] { comm.recv(data, 3); }, {"rank 3 died"});
        if (comm.rank() == 3) sleep_for(60);
      },
      cpu(20));
  join_all(ranks, {0, 3});
  ranks[3].signal(SIGKILL);
  EXPECT_EQ(ranks[0].join(), 0);
}

TEST_F(ProcessesAcrossHosts, AForkedChildNeitherHidesADeathNorMakesCalls) {
  const auto forked = shared<std::atomic<bool>>();
  std::vector<Child> ranks = start_on_hosts("ab", [&](Communicator& comm) {
    comm.barrier();
    if (comm.rank() == 0) {
      expect_error<PeerLostError>([&] { comm.barrier(); }, {"rank 1 died"});
    } else if (fork() == 0) {
      expect_error<UsageError>([&] { comm.barrier(); });
      const UniqueId id = UniqueId::generate();
      std::vector<Communicator> own;
      expect_error<UsageError>(
          [&] {
            group([&] {
              for (int rank = 0; rank < 2; ++rank) own.push_back(join("ab", rank, id));
            });
          },
          {"spawn or exec"});
      *forked = !HasFailure();
      sleep_for(2);
      _exit(0);
    } else {
      sleep_for(60);
    }
  });
  wait_until([&] { return forked->load(); });
  ranks[1].signal(SIGKILL);
  join_all(ranks, {1});
}

}  // namespace
}  // namespace allfold::test

// Real processes and real signals.
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <random>

#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

struct Scene {
  std::atomic<int> running;
  std::atomic<int> noticed;
  /// When each rank's call failed.
  std::array<std::atomic<double>, 8> failed_at;
};

/// They may have failed in different calls, and all begin a new step.
void expect_survivors(Communicator& comm, int size) {
  Communicator smaller = comm.shrink({}, cpu(), {.check_retry = false});
  EXPECT_EQ(smaller.size(), size);
  exercise_all_reduce(smaller, {1000});
}

/// Loops an exercise on 3 ranks and signals one. Returns how long the slower survivor took to fail.
template <class Expected>
double strike(const Exercise& exercise, Workload workload, int victim, int signal, double delay,
              double timeout = 60) {
  const auto scene = shared<Scene>();
  auto ranks = start_ranks(3, [&](Communicator& patient) {
    Communicator comm = patient.split(0, 0, cpu(timeout));
    ++scene->running;
    const Error error = expect_error<Expected>(
        [&] {
          for (;; ++workload.iteration) exercise.run(comm, workload);
        },
        {"rank " + std::to_string(victim)});
    scene->failed_at[comm.rank()] = now();
    EXPECT_EQ(error.ranks(), std::vector{victim}) << error.what();
    expect_survivors(comm, 2);
  });
  wait_until([&] { return scene->running == 3; });
  sleep_for(delay);
  const double struck_at = now();
  ranks[victim].signal(signal);
  join_all(ranks, {victim});
  return *std::ranges::max_element(scene->failed_at) - struck_at;
}

// KILL_SWEEP_ROUNDS=26 makes it 1,014 kills.
TEST(KillSweep, NamesTheVictimInEveryCallAtSeededMoments) {
  const char* rounds = std::getenv("KILL_SWEEP_ROUNDS");
  std::mt19937 random(1);
  std::vector<double> times;
  for (int round = rounds != nullptr ? std::stoi(rounds) : 2; round > 0; --round) {
    for (const Exercise& exercise : exercises()) {
      for (int victim = 0; victim < 3; ++victim) {
        SCOPED_TRACE(std::string{exercise.name} + ", kill " + std::to_string(times.size()));
        const Workload workload{std::array{1U, 3000U, 1U << 18U}[random() % 3], 0,
                                random() % 2 == 0,
                                random() % 2 == 0 ? Memory::ordinary : Memory::allocated};
        times.push_back(
            strike<PeerLostError>(exercise, workload, victim, SIGKILL, 1e-6 * (random() % 20'000)));
      }
    }
  }
  std::ranges::sort(times);
  std::cout << times.size() << " kills; detection: median " << 1e3 * times[times.size() / 2]
            << " ms, worst " << 1e3 * times.back() << " ms\n";
}

TEST(Stop, IsNamedAtTheTimeoutAndDroppedByShrink) {
  for (int victim = 0; victim < 3; ++victim) {
    strike<TimeoutError>(exercises().front(), {1 << 18}, victim, SIGSTOP, 0.003 * victim, 1);
  }
}

TEST(Death, FailsOnlyTheCallsThatNeedTheVictim) {
  auto ranks = start_ranks(4, [](Communicator& comm) {
    std::array data{comm.rank()};
    if (comm.rank() == 3) {
      comm.send(data, 2);
      raise(SIGKILL);
    }
    wait_until([&] { return !comm.lost_ranks().empty(); });
    EXPECT_EQ(comm.lost_ranks(), std::vector{3});
    if (comm.rank() == 2) comm.recv(data, 3);
    if (comm.rank() < 2) comm.recv(data, comm.rank() + 1);
    // Longer than any wait for gossip.
    sleep_for(0.6);
    if (comm.rank() > 0) comm.send(data, comm.rank() - 1);
    EXPECT_EQ(data[0], 3);
    EXPECT_FALSE(comm.error());
    // Rank 2 gives up, and the others name the cause.
    const Error error = expect_error<PeerLostError>([&] { comm.recv(data, comm.rank() + 1); },
                                                    {"recv(1 × int32", "rank 3 died"});
    EXPECT_EQ(error.ranks(), std::vector{3});
  });
  join_all(ranks, {3});
}

TEST(Death, FailsASendThatWouldNeverWait) {
  auto ranks = start_ranks(2, [](Communicator& comm) {
    if (comm.rank() == 1) raise(SIGKILL);
    wait_until([&] { return !comm.lost_ranks().empty(); });
    expect_error<PeerLostError>([&] { comm.send(std::array{1}, 1); }, {"rank 1 died"});
  });
  join_all(ranks, {1});
}

TEST(Death, InALongCallIsNamedWhileAnotherRankIsLate) {
  const auto scene = shared<Scene>();
  auto ranks = start_ranks(3, [&](Communicator& comm) {
    ++scene->running;
    if (comm.rank() == 2) return wait_until([&] { return scene->noticed > 0; });
    expect_error<PeerLostError>([&] { exercise_all_reduce(comm, {1 << 20}); }, {"rank 0 died"});
    ++scene->noticed;
  });
  wait_until([&] { return scene->running == 3; });
  sleep_for(0.3);
  ranks[0].signal(SIGKILL);
  join_all(ranks, {0});
}

TEST(Death, ShowsInANonBlockingCall) {
  auto ranks = start_ranks(3, [](Communicator& comm) {
    if (comm.rank() == 1) raise(SIGKILL);
    expect_error<PeerLostError>([&] { async([&] { comm.barrier(); }).wait(); }, {"rank 1 died"});
    EXPECT_EQ(comm.error()->ranks(), std::vector{1});
  });
  join_all(ranks, {1});
}

TEST(Death, OfASecondRankDuringShrinkLeavesTheRestAgreed) {
  for (int moment = 0; moment < 40; ++moment) {
    const auto scene = shared<Scene>();
    const int second = 1 + moment % 4;
    auto ranks = start_ranks(5, [&](Communicator& comm) {
      if (comm.rank() == 0) raise(SIGKILL);
      expect_error<PeerLostError>([&] { comm.barrier(); });
      ++scene->noticed;
      while (scene->noticed < 4) sched_yield();
      if (comm.rank() == second) {
        std::signal(SIGALRM, [](int) { raise(SIGKILL); });
        ualarm(1 + 60 * moment, 0);
      }
      // A shrink that ends before the second death includes that rank, and a further one drops it.
      for (Communicator current = comm.shrink();; current = current.shrink()) {
        while (comm.rank() == second) pause();
        if (current.size() == 3) return exercise_all_reduce(current, {100});
        ASSERT_EQ(current.size(), 4);
        expect_error<PeerLostError>([&] { current.barrier(); });
      }
    });
    join_all(ranks, {0, second});
  }
}

TEST(Death, DuringSetUpIsNamed) {
  for (const bool victim_is_first : {false, true}) {
    const UniqueId id = UniqueId::generate_local();
    const auto join_late = [&](bool late, int rank) {
      if (late) sleep_for(0.3);
      const Communicator comm(3, rank, id, cpu());
    };
    const Child victim([&] { join_late(!victim_is_first, 2); });
    Child survivor([&] {
      expect_error<PeerLostError>([&] { join_late(victim_is_first, 0); }, {"rank 2 died"});
    });
    sleep_for(1);
    victim.signal(SIGKILL);
    EXPECT_EQ(survivor.join(), 0);
  }
}

TEST(Exit, WithoutDestroyFailsNoCallThatItTookPartIn) {
  for (const bool abruptly : {false, true}) {
    on_processes(4, [&](Communicator& comm) {
      exercise_all_reduce(comm, {.count = 500'000, .memory = Memory::allocated});
      if (abruptly) _exit(0);
    });
  }
}

TEST(Fork, TheChildsCallsFailAndTheParentCarriesOn) {
  on_processes(2, [](Communicator& comm) {
    auto kept = allocate_array<int>(1, Device::cpu());
    kept[0] = 5;
    async([&] { comm.barrier(); }).wait();
    Child worker([&] {
      expect_error<UsageError>([&] { comm.barrier(); }, {"forked child"});
      comm.abort();
      comm = {};
      kept.reset();
      Communicator own(1, 0, UniqueId::generate_local(), cpu());
      exercise_all_reduce(own, {.count = 3, .memory = Memory::allocated});
    });
    EXPECT_EQ(worker.join(), 0);
    EXPECT_EQ(kept[0], 5);
    exercise_everything(comm, {100});
  });
}

TEST(Fork, AWorkerThatOutlivesItsRankDoesNotHideTheDeath) {
  const auto scene = shared<Scene>();
  auto ranks = start_ranks(2, [&](Communicator& comm) {
    if (comm.rank() == 0) {
      expect_error<PeerLostError>([&] { comm.barrier(); }, {"rank 1 died"});
      ++scene->noticed;
      return;
    }
    const Child worker([&] {
      prctl(PR_SET_PDEATHSIG, 0);
      ++scene->running;
      wait_until([&] { return scene->noticed > 0; });
    });
    wait_until([&] { return scene->running > 0; });
    raise(SIGKILL);
  });
  join_all(ranks, {1});
}

TEST(Status, ShowsWhoWaitsForWhomEvenIfOneIsStopped) {
  auto ranks = start_ranks(3, [](Communicator& comm) {
    comm.barrier();
    if (comm.rank() == 1) raise(SIGSTOP);
    // Reading one's own board must not drop the lock that shows that one is alive.
    EXPECT_FALSE(live_jobs().empty());
    sleep_for(comm.rank() == 1 ? 0.1 : 0);
    exercise_all_reduce(comm, {1000});
  });
  JobStatus job;
  wait_until([&] {
    for (const JobStatus& found : live_jobs()) {
      if (found.ranks[0].pid == ranks[0].pid()) job = found;
    }
    return job.ranks.size() == 3 && job.ranks[0].waiting_for == std::vector{1} &&
           job.ranks[1].state == "stopped";
  });
  EXPECT_EQ(job.ranks[0].state, "waiting");
  EXPECT_EQ(job.ranks[0].waiting_in->description, "all_reduce(1000 × uint32, sum)");
  EXPECT_GT(job.ranks[0].waited_seconds, 0);
  EXPECT_EQ(job.ranks[1].pid, ranks[1].pid());
  EXPECT_EQ(job.ranks[1].last_calls.back().description, "barrier()");
  ranks[1].signal(SIGCONT);
  join_all(ranks);
}

TEST(Death, IsNamedOnEveryCommunicatorOfAGroup) {
  auto ranks = start_ranks(3, [](Communicator& comm) {
    Communicator other = comm.split(0, 0);
    other.barrier();
    if (comm.rank() == 2) raise(SIGKILL);
    const auto both = [&] {
      comm.barrier();
      other.barrier();
    };
    expect_error<PeerLostError>([&] { group(both); }, {"rank 2 died"});
    expect_error<PeerLostError>([&] { comm.barrier(); }, {"rank 2 died"});
    expect_error<PeerLostError>([&] { other.barrier(); }, {"rank 2 died"});
  });
  join_all(ranks, {2});
}

TEST(Stop, OfTheWholeJobDoesNotCountTowardsTheTimeout) {
  const auto scene = shared<Scene>();
  auto ranks = start_ranks(2, [&](Communicator& patient) {
    Communicator comm = patient.split(0, 0, cpu(2));
    ++scene->running;
    if (comm.rank() == 1) wait_until([&] { return scene->noticed > 0; });
    comm.barrier();
  });
  wait_until([&] { return scene->running == 2; });
  sleep_for(0.1);
  ranks[0].signal(SIGSTOP);
  sleep_for(2.2);
  ranks[0].signal(SIGCONT);
  sleep_for(0.1);
  ++scene->noticed;
  join_all(ranks);
}

}  // namespace
}  // namespace allfold::test

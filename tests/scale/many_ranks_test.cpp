// What changes with the number of ranks on a host: beyond 16 they take turns to inspect each other
// and open each other's memory on request, and beyond 64 they queue at set-up.
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "bootstrap/bootstrap.hpp"
#include "bootstrap/polling.hpp"
#include "scale/job.hpp"
#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

constexpr int ranks_taking_turns = 18;

std::ptrdiff_t descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST(ManyRanks, HoldNoMoreDescriptorsThanFewAndNeedFewerThanTheirNumber) {
  const auto few = scale::run_job({.ranks = 18});
  const auto many = scale::run_job({.ranks = 200, .descriptor_limit = 170});
  for (std::size_t step = 0; step < few.size(); ++step)
    EXPECT_EQ(many[step].descriptors, few[step].descriptors) << few[step].name;
}

TEST(ManyRanks, ShareOnePassOverTheLocksHoweverManyComeDuringIt) {
  constexpr std::chrono::seconds pause{10};
  bootstrap::SharedScan scan{};
  std::vector<int> visits(100);
  const std::function<void(int)> visit = [&](int rank) {
    ++visits[rank];
    scan.help(visits.size(), pause, visit);
  };
  for (int caller = 0; caller < 3; ++caller) scan.help(visits.size(), pause, visit);
  EXPECT_EQ(visits, std::vector(visits.size(), 1));
  scan.help(visits.size(), {}, [&](int rank) { ++visits[rank]; });
  EXPECT_EQ(visits, std::vector(visits.size(), 2));
}

TEST(ManyRanks, NameOneThatDiesInSetUp) {
  const UniqueId id = UniqueId::generate_local();
  constexpr int victim = 11;
  std::vector<Child> ranks;
  ranks.reserve(ranks_taking_turns);
  for (int rank = 0; rank < ranks_taking_turns; ++rank) {
    ranks.emplace_back([&] {
      bootstrap::Bootstrap all({id, ranks_taking_turns, rank}, Seconds{60}, nullptr);
      if (rank == victim) raise(SIGKILL);
      EXPECT_EQ(expect_error<PeerLostError>([&] { all.barrier(); }).ranks(), std::vector{victim});
    });
  }
  join_all(ranks, {victim});
}

TEST(ManyRanks, NameOneThatNeverComesToSetUp) {
  const UniqueId id = UniqueId::generate_local();
  in_parallel(ranks_taking_turns - 1, [&](int rank) {
    const Error error = expect_error<TimeoutError>(
        [&] { return Communicator(ranks_taking_turns, rank, id, cpu(rank == 3 ? 1 : 60)); });
    EXPECT_EQ(error.ranks(), std::vector{ranks_taking_turns - 1});
  });
}

TEST(ManyRanks, FindAMismatchWhileAnotherIsLate) {
  const auto failures = shared<std::atomic<int>>();
  on_processes(ranks_taking_turns, [&](Communicator& comm) {
    if (comm.rank() == 0) return wait_until([&] { return *failures == comm.size() - 1; });
    std::vector<float> data(comm.rank() == 7 ? 9 : 10);
    expect_error<MismatchError>([&] { comm.all_reduce(data, Op::sum); }, {"rank 7 passed"});
    ++*failures;
  });
}

TEST(ManyRanks, FindASplitThatMeetsAnotherCall) {
  on_processes(ranks_taking_turns, [](Communicator& comm) {
    const auto call = [&] {
      return comm.rank() == 5 ? comm.grow(comm.size() + 1, std::nullopt)
                              : comm.split(comm.rank() % 2, 0);
    };
    expect_error<MismatchError>(call, {"rank 5 passed"});
  });
}

TEST(ManyRanks, FindACycleOfReceives) {
  on_processes(ranks_taking_turns, [](Communicator& comm) {
    std::array<int, 1> data{};
    expect_error<MismatchError>([&] { comm.recv(data, (comm.rank() + 1) % comm.size()); },
                                {"each waits for another"});
  });
}

TEST(ManyRanks, BlameTheEndOfAChainOfWaits) {
  const auto failures = shared<std::atomic<int>>();
  on_processes(ranks_taking_turns, [&](Communicator& comm) {
    comm.barrier();
    const int last = comm.size() - 1;
    if (comm.rank() == last) return wait_until([&] { return *failures == last; });
    comm.set_timeout(Seconds{comm.rank() == 0 ? 1 : 60});
    std::array<int, 1> data{};
    const Error error = expect_error<TimeoutError>([&] { comm.recv(data, comm.rank() + 1); });
    EXPECT_EQ(error.ranks(), std::vector{last});
    ++*failures;
  });
}

/// Whether this rank's peers read its allocated input in place.
bool sums_in_place(Communicator& comm, std::size_t count) {
  exercise_all_reduce(comm, {.count = count, .memory = Memory::allocated});
  return comm.last_choice().protocol == Protocol::direct;
}

Options zero_copy() {
  Options options = cpu();
  options.protocol = Protocol::direct;
  return options;
}

/// Many ranks stage their first calls, while they open each other's arenas.
bool comes_to_sum_in_place(Communicator& comm) {
  sums_in_place(comm, 1000);
  sums_in_place(comm, 1000);
  return sums_in_place(comm, 1000);
}

void drop_privileges() {
  // Root may open any process's files.
  constexpr uid_t nobody = 65534;
  ASSERT_TRUE(geteuid() != 0 || setuid(nobody) == 0);
  prctl(PR_SET_DUMPABLE, 0);
}

TEST(PeerArenas, AreReadAsTheyGrowWithoutADescriptorForEach) {
  for (const Placement placement : {Placement::processes, Placement::two_threads_a_process}) {
    on_ranks(
        placement, ranks_taking_turns,
        [&](Communicator& comm) {
          const std::ptrdiff_t before = descriptors();
          EXPECT_TRUE(comes_to_sum_in_place(comm));
          EXPECT_TRUE(sums_in_place(comm, 300'000));
          exercise_everything(comm, {.count = 1000, .memory = Memory::allocated_on_odd_ranks});
          if (placement == Placement::processes) {
            EXPECT_EQ(descriptors(), before);
          }
        },
        zero_copy());
  }
}

TEST(PeerArenas, AreStagedOnlyByManyRanksThatHaveDroppedTheirPrivileges) {
  for (const int size : {4, ranks_taking_turns}) {
    on_processes(
        size,
        [](Communicator& comm) {
          drop_privileges();
          comm.barrier();
          EXPECT_EQ(comes_to_sum_in_place(comm), comm.size() <= 16);
        },
        zero_copy());
  }
}

TEST(PeerArenas, OnceOpenAreReadWhateverTheUser) {
  on_processes(
      ranks_taking_turns,
      [](Communicator& comm) {
        EXPECT_TRUE(comes_to_sum_in_place(comm));
        drop_privileges();
        EXPECT_TRUE(sums_in_place(comm, 300'000));
      },
      zero_copy());
}

}  // namespace
}  // namespace allfold::test

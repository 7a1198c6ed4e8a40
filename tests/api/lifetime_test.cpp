// Making, splitting, sharing between threads and ending communicators.
#include <unistd.h>

#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

TEST(Split, OrdersByKeyThenRankAndLeavesOutThoseWithNoColor) {
  for (const Placement placement : {Placement::threads, Placement::processes}) {
    on_ranks(placement, 7, [](Communicator& comm) {
      const int rank = comm.rank();
      Communicator part =
          comm.split(rank == 6 ? Communicator::no_color : rank % 2, rank < 4 ? 5 : -5);
      ASSERT_EQ(static_cast<bool>(part), rank != 6);
      if (part) {
        std::vector<int> members(3);
        part.all_gather(std::array{rank}, members);
        EXPECT_EQ(members, (rank % 2 == 0 ? std::vector{4, 0, 2} : std::vector{5, 1, 3}));
        EXPECT_EQ(part.options().timeout, comm.options().timeout);
        EXPECT_EQ(part.split(part.rank(), 0).size(), 1);
      }
      exercise_all_reduce(comm, {10});
    });
  }
}

TEST(Split, OutlivesItsParent) {
  on_threads(4, [](Communicator& comm) {
    Communicator child = comm.split(0, -comm.rank());
    EXPECT_EQ(child.rank(), 3 - comm.rank());
    comm.destroy();
    exercise_everything(child, {10});
  });
}

TEST(Threads, SixteenARankSetUpAndWorkAtOnce) {
  constexpr int each = 16;
  std::vector<UniqueId> ids(each);
  std::ranges::generate(ids, UniqueId::generate);
  in_parallel(3 * each, [&](int index) {
    Communicator comm(3, index / each, ids[index % each], cpu());
    exercise_everything(comm, {5});
    exercise_all_reduce(comm, {50'000});
  });
}

TEST(Threads, ASecondCallerIsRefusedAndDoesNoHarm) {
  auto comms = Communicator::create_all(2, cpu());
  in_parallel(2, [&](int index) {
    if (index == 0) return comms[0].barrier();
    wait_until([] {
      return std::ranges::any_of(live_jobs(), [](const JobStatus& job) {
        return job.ranks[0].pid == getpid() && job.ranks[0].state == "waiting";
      });
    });
    expect_error<UsageError>([&] { comms[0].barrier(); }, {"another thread"});
    comms[1].barrier();
  });
}

TEST(Destroy, NeedsNoPeerAndEndsAllUse) {
  auto comms = Communicator::create_all(2, cpu());
  comms[0].destroy();
  comms[0].destroy();
  comms[0].abort();
  EXPECT_FALSE(comms[0]);
  EXPECT_FALSE(comms[1].error());
  expect_error<UsageError>([&] { comms[0].barrier(); }, {"destroyed"});
  expect_error<UsageError>([] { Communicator().barrier(); }, {"holds no rank"});
}

TEST(UniqueIds, CanBeUsedAgain) {
  const UniqueId id = UniqueId::generate_local();
  in_parallel(3, [&](int rank) {
    std::vector<Communicator> all;
    all.reserve(20);
    for (int i = 0; i < 20; ++i) all.emplace_back(3, rank, id, cpu());
    for (Communicator& comm : all) exercise_all_reduce(comm, {3});
  });
}

}  // namespace
}  // namespace allfold::test
